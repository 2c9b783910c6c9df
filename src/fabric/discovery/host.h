#pragma once

// What the kernel's files and the GPU's driver say about this machine.

#include "fabric/discovery/properties.h"

namespace weft::fabric {

// `sys` is where sysfs is mounted. The GPUs' fields are left as they are.
Host read_host(const std::string& sys = "/sys");

// Adds what the provider left out of `offer`. `pci_address` may be empty.
void complete_from_sysfs(Offer& offer, const std::string& pci_address,
                         const std::string& sys = "/sys");

// Fills in the GPUs' fields, where there is a CUDA driver. The active one is this thread's.
void ask_cuda(Host& host);
int gpu_that_holds(const void* address);

}  // namespace weft::fabric
