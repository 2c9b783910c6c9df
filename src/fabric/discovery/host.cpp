#include "fabric/discovery/host.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <charconv>
#include <climits>

#include "fabric/discovery/quirks.h"

namespace weft::fabric {
namespace {

// Empty where the file is missing, or can't be read.
std::string first_line(const std::string& path) {
  char text[256];
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return "";
  const std::string line(text, std::max<ssize_t>(read(file, text, sizeof text), 0));
  close(file);
  return line.substr(0, line.find('\n'));
}

template <class T>
T leading_number(std::string_view text, T otherwise, int base = 10) {
  std::from_chars(text.data(), text.data() + text.size(), otherwise, base);
  return otherwise;
}

// The PCI function at `link`, or the one above it: a virtio interface hangs below its own.
PciPlace place_of(const std::string& link) {
  char resolved[PATH_MAX];
  if (realpath(link.c_str(), resolved) == nullptr) return {};
  for (std::string path = resolved; !path.empty(); path.resize(path.rfind('/'))) {
    if (access((path + "/class").c_str(), F_OK) != 0 || path.find("/pci") == path.npos) continue;
    return {path, leading_number(first_line(path + "/numa_node"), -1)};
  }
  return {};
}

bool is_accelerator(const std::string& device) {
  const std::string kind = first_line(device + "/class");
  // A server's management display is a VGA controller too, but not from a GPU vendor.
  const std::string vendor = first_line(device + "/vendor");
  const bool makes_gpus = vendor == "0x10de" || vendor == "0x8086" || vendor == "0x1002";
  return kind.starts_with("0x12") || (kind.starts_with("0x03") && makes_gpus);
}

// Calls a function of CUDA's driver, and says whether it was there and succeeded.
template <class... Arguments>
bool call_cuda(const char* name, Arguments... arguments) {
  static void* const kDriver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  void* function = kDriver != nullptr ? dlsym(kDriver, name) : nullptr;
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

}  // namespace

Host read_host(const std::string& sys) {
  Host host = {.product = first_line(sys + "/class/dmi/id/product_name")};
  utsname system{};
  uname(&system);
  const std::string_view release = system.release;
  host.kernel = {leading_number(release, 0),
                 leading_number(release.substr(release.find('.') + 1), 0)};
  cpu_set_t cores{};
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) host.cores = CPU_COUNT(&cores);

  glob_t devices{};
  glob((sys + "/bus/pci/devices/*").c_str(), 0, nullptr, &devices);
  for (const char* device : std::span(devices.gl_pathv, devices.gl_pathc)) {
    if (is_accelerator(device)) host.accelerators.push_back(place_of(device));
  }
  globfree(&devices);
  return host;
}

void complete_from_sysfs(Offer& offer, const std::string& pci_address, const std::string& sys) {
  const bool is_interface = quirks_of(offer.provider).uses_sockets;
  const std::string folder = is_interface ? sys + "/class/net/" + offer.domain
                                          : sys + "/class/infiniband/" + offer.device_name;
  offer.place =
      place_of(pci_address.empty() ? folder + "/device" : sys + "/bus/pci/devices/" + pci_address);
  if (offer.link_bps == 0) {
    offer.link_bps = leading_number<uint64_t>(first_line(folder + "/speed"), 0) * 1'000'000;
  }
  std::string guid = first_line(folder + (is_interface ? "/address" : "/node_guid"));
  std::erase(guid, ':');
  offer.guid = leading_number<uint64_t>(guid, 0, 16);
}

void ask_cuda(Host& host) {
  constexpr int kDmaBufSupported = 124;
  if (!call_cuda("cuInit", 0U) || !call_cuda("cuDeviceGetCount", &host.gpu_count)) return;
  if (!call_cuda("cuCtxGetDevice", &host.active_gpu)) host.active_gpu = 0;
  int supported = 0;
  call_cuda("cuDeviceGetAttribute", &supported, kDmaBufSupported, host.active_gpu);
  host.gpu_has_dma_buf = supported != 0;
}

int gpu_that_holds(const void* address) {
  constexpr int kDeviceOrdinal = 9;
  int ordinal = 0;
  call_cuda("cuPointerGetAttribute", &ordinal, kDeviceOrdinal, address);
  return ordinal;
}

}  // namespace weft::fabric
