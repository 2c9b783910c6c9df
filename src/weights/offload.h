#pragma once

namespace weft {

// What a job keeps in the host's pinned memory, to spare the device's.
struct Offload {
  bool activations = false;  // Each block's input, from its forward pass to its backward.
  bool optimizer = false;    // The moments and master weights, which updates reach over the bus.
  bool weights = false;      // A unit's values, which are copied in while the one before it runs.

  bool any() const { return activations || optimizer || weights; }
};

}  // namespace weft
