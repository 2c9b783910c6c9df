#include <nlohmann/json.hpp>

#include "backends/devices.h"
#include "cli/commands.h"
#include "comm/transport.h"
#include "core/error.h"
#include "core/files.h"
#include "core/units.h"
#include "deploy/device_access.h"
#include "fabric/nic.h"
#include "formats/records.h"

namespace weft::cli {
namespace {

// Opens the device, and runs a matmul on it.
std::string try_device(const std::string& name) {
  const std::unique_ptr<Backend> backend = open_device(name);
  constexpr int64_t kSize = 64;
  const Tensor ones = backend->allocate(backend->info().fastest, kSize, kSize);
  const Tensor result = backend->allocate(DType::kF32, kSize, kSize);
  backend->run(ops::Fill{ones, 1});
  backend->run(ops::Matmul{.a = ones, .b = ones, .out = result});
  if (to_floats(backend->to_host(result)) != std::vector<float>(kSize * kSize, kSize)) {
    fail("it gave a wrong result for a matmul. Reinstall its driver and libraries.");
  }
  const DeviceInfo& info = backend->info();
  return fmt::format("{}, {} free, fastest in {}", info.description, format_bytes(info.memory),
                     name_of(info.fastest));
}

std::string try_temporary_folder() {
  File file = File::temporary();
  file.write("weft");
  const Path folder = file.path().parent_path();
  return fmt::format("{} has {} free for tokenized data", folder.string(),
                     format_bytes(static_cast<int64_t>(std::filesystem::space(folder).available)));
}

std::string try_transport(std::string_view name) {
  load_transport(name);
  std::string carries;
  for (const DeviceKind& kind : kDeviceKinds) {
    if (kind.transport != name || kind.is_for_tests) continue;
    carries += fmt::format("{}{}", carries.empty() ? "" : " and ", kind.name);
  }
  return fmt::format("loads, and carries {} tensors between ranks", carries);
}

// MPI and NCCL pass messages through /dev/shm, and a container's default of 64 MB is too little.
std::string try_shared_memory() {
  const auto room = static_cast<int64_t>(std::filesystem::space("/dev/shm").available);
  if (room < kGiB) {
    fail(
        "it has {} free, and several ranks want 1 GiB. Use Docker's --shm-size, or mount a "
        "memory-backed volume there.",
        format_bytes(room));
  }
  return format_bytes(room) + " free";
}

// A driver that can't open its file only says that there is no device.
std::string try_device_files() {
  const std::vector<Path> files = deploy::find_device_files("/dev");
  deploy::require_access(files);
  return files.empty() ? "has no GPU or RDMA device"
                       : fmt::format("this user may open its {} GPU and RDMA files", files.size());
}

class Doctor : public Command {
 public:
  void declare(Options& /*options*/) override {}

  int run() override {
    for (const DeviceKind& kind : kDeviceKinds) {
      if (!kind.is_for_tests) check_devices(kind);
    }
    check("mpi", [] { return try_transport("mpi"); });
    check("nccl", [] { return try_transport("nccl"); });
    check("arrow", [] {
      require_arrow();
      return "loads, and reads Parquet and Arrow files";
    });
    check_nics();
    check("/dev", try_device_files);
    check("/dev/shm", try_shared_memory);
    check("TMPDIR", try_temporary_folder);
    text_.pop_back();
    print({{"checks", checks_}}, text_);
    return 0;
  }

 private:
  void report(const std::string& name, bool works, const std::string& detail) {
    checks_.push_back({{"name", name}, {"ok", works}, {"detail", detail}});
    text_ += fmt::format("{:<4}{:<10}{}\n", works ? "ok" : "no", name, detail);
  }

  void check(const std::string& name, const std::function<std::string()>& attempt) {
    try {
      report(name, true, attempt());
    } catch (const std::exception& error) {
      report(name, false, error.what());
    }
  }

  void check_devices(const DeviceKind& kind) {
    try {
      for (int i = 0, count = count_devices(kind.name); i < count; ++i) {
        const std::string name =
            kind.is_host ? std::string(kind.name) : fmt::format("{}:{}", kind.name, i);
        check(name, [&] { return try_device(name); });
      }
    } catch (const Error& error) {
      report(std::string(kind.name), false, error.what());
    }
  }

  void check_nics() {
    constexpr int kUnderDetail = 16;
    const auto [nics, why_none] = list_nics();
    if (nics.empty()) report("nic", false, why_none);
    for (size_t i = 0; i < nics.size(); ++i) {
      const Nic& nic = nics[i];
      report(fmt::format("nic:{}", i), nic.fault.empty(),
             nic.fault.empty() ? describe(nic, kUnderDetail) : nic.name + ": " + nic.fault);
    }
    for (const std::string& name : unused_rdma_devices(nics)) {
      report("rdma", false,
             name +
                 " is up, and libfabric doesn't use it. Check FI_PROVIDER, that it has an IP "
                 "address, and that ibverbs-providers is installed.");
    }
  }

  Json checks_ = Json::array();
  std::string text_;
};

}  // namespace

std::unique_ptr<Command> doctor_command() { return std::make_unique<Doctor>(); }

}  // namespace weft::cli
