#pragma once

// libfabric, loaded on first use. Linking it would run its start-up code before ours, and some
// builds then take over the program's signal handlers.

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <array>
#include <memory>
#include <string_view>

#include "fabric/discovery/properties.h"

namespace weft::fabric {

// All else in libfabric is called through the objects that these make.
struct Libfabric {
  Version api;  // The API version that weft requests.
  decltype(&fi_getinfo) getinfo;
  decltype(&fi_dupinfo) dupinfo;
  decltype(&fi_freeinfo) freeinfo;
  decltype(&fi_fabric) fabric;
  decltype(&fi_strerror) strerror;
};

const Libfabric& libfabric();

// Fails on a negative `status`.
void check(ssize_t status, std::string_view doing);

struct Release {
  void operator()(fi_info* info) const { libfabric().freeinfo(info); }
  void operator()(auto* object) const { fi_close(&object->fid); }
};

template <class T>
using Owned = std::unique_ptr<T, Release>;

// `open` is given the place for the new object, and returns a status.
template <class T>
Owned<T> make_owned(std::string_view doing, const auto& open) {
  T* object = nullptr;
  check(open(&object), doing);
  return Owned<T>(object);
}

struct Domain {
  explicit Domain(fi_info& offered);

  fi_info& info;
  Owned<fid_fabric> fabric;
  Owned<fid_domain> domain;
};

// An endpoint's name, padded with zeros.
using Address = std::array<char, 64>;

// An endpoint that is bound and enabled at once, because some providers crash when an unbound one
// is closed.
struct Endpoint {
  explicit Endpoint(const Domain& domain);

  Owned<fid_av> peers;
  Owned<fid_cq> completions;
  Owned<fid_ep> endpoint;
  Address address{};
  bool spares_cuda = false;  // It will reach GPU memory without calling CUDA.
};

// What later versions add is declared here, so that a build against 1.17's headers can use a later
// library. Later versions also append fields to structs, and Roomy<T> pads T with zeros for them.
template <class T>
struct Roomy : T {
  uint64_t later_fields[8];
};
constexpr int kOptionCudaApiPermitted = 10;              // 1.18
constexpr uint64_t kRegisterDmaBuf = uint64_t{1} << 40;  // 1.20
struct DmaBuf {                                          // 1.20
  int descriptor;
  uint64_t offset;
  size_t bytes;
  void* base;
};

}  // namespace weft::fabric
