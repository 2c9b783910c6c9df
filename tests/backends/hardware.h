#pragma once

#include <cstdlib>
#include <string>

#include "backends/devices.h"
#include "core/error.h"

namespace weft::test {

// Why there is no such device, or "".
inline std::string absence_of(const std::string& device) {
  try {
    count_devices(device);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

// What the CUDA back end is to do differently.
struct CudaSettings {
  int sm;                   // The generation whose paths and shared-memory limit it takes.
  bool only_cudnn = false;  // For attention, however short the sequences.
  std::string faulty;       // The operation whose fast kernels get a row wrong.
  bool one_pass = false;    // For attention's backward, however few the sequences.

  std::string name() const { return fmt::format("sm_{}{}", sm, only_cudnn ? "_cudnn" : ""); }
};

// Null, with the reason, if there is no GPU that can act so.
inline std::unique_ptr<Backend> open_cuda_as(const CudaSettings& settings, std::string& absence) {
  absence = absence_of("cuda");
  if (!absence.empty()) return nullptr;
  const std::pair<const char*, std::string> variables[] = {
      {"WEFT_CUDA_ARCH", std::to_string(settings.sm)},
      {"WEFT_CUDA_SHORT_ATTENTION", settings.only_cudnn ? "0" : ""},
      {"WEFT_CUDA_ONE_PASS", settings.one_pass ? "0" : ""},
      {"WEFT_CUDA_FAULT", settings.faulty}};
  for (const auto& [name, value] : variables) setenv(name, value.c_str(), 1);
  std::unique_ptr<Backend> backend;
  try {
    backend = open_device("cuda");
  } catch (const InputError& error) {
    absence = error.what();
  }
  for (const auto& [name, value] : variables) unsetenv(name);
  return backend;
}

}  // namespace weft::test
