#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "core/tensor.h"
#include "model/lora.h"
#include "model/rope_config.h"

namespace weft {

class Var;
struct Builder;

// A block, or a part of one. It maps the residual stream, or its norm, to [tokens, width].
using Layer = std::function<Var(Var)>;

struct Routing {
  int64_t experts = 0, chosen = 0;
  double balance = 0;  // The coefficient of the balance loss.

  bool operator==(const Routing&) const = default;
};

// A matrix with a row for each token, which one block gives to later ones.
struct SideValue {
  std::string name;
  int64_t width = 0;
  // The tensor-parallel ranks divide its columns. Otherwise they hold it as they do the stream.
  bool is_split = false;

  bool operator==(const SideValue&) const = default;
};

// What a layer keeps of earlier tokens during generation.
struct CacheSpec {
  int64_t width = 0;      // Values for each token, in the activations' type.
  int64_t window = 0;     // How many tokens matter, as ops::Heads has it.
  bool is_state = false;  // Then `width` is of fp32 values for a whole sequence.

  auto operator<=>(const CacheSpec&) const = default;
};

// What layers say of themselves as they are built. It is all that the rest of weft knows of them.
struct LayerDescription {
  struct Split {
    int64_t count;
    const char* what;  // "KV heads"
  };

  double matmul_weights = 0;  // That one token is multiplied by, which is a measure of its time.
  std::vector<Split> splits;  // What tensor parallelism must divide evenly.
  std::vector<Split> mixers;  // What context parallelism divides, so that each rank has some.
  std::optional<Routing> routing;
  std::vector<RopeConfig> ropes;
  std::vector<SideValue> gives, takes;
  std::vector<LoraTarget> lora_targets;  // Listed only under LoRA, and then adapted or not.
  std::vector<CacheSpec> caches;
  std::map<std::string, int64_t> shared_caches;  // The indices of those that have names.
};

// One block's settings, of any family. A family's own struct has them, with
//   Layer build(const Builder&) const;
//   bool operator==(const Spec&) const = default;
class LayerSpec {
 public:
  template <class Spec>
  static LayerSpec of(const Spec& spec) {
    return LayerSpec(std::make_shared<Held<Spec>>(spec));
  }

  Layer build(const Builder& builder) const;
  const LayerDescription& description() const { return held_->description; }
  // Null if it is another family's.
  template <class Spec>
  const Spec* as() const {
    const auto* held = dynamic_cast<const Held<Spec>*>(held_.get());
    return held != nullptr ? &held->spec : nullptr;
  }
  bool operator==(const LayerSpec& other) const {
    return held_ == other.held_ || held_->equals(other);
  }

 private:
  friend struct ModelConfig;  // Which sets the description.

  struct Any {
    virtual ~Any() = default;
    virtual Layer build(const Builder& builder) const = 0;
    virtual bool equals(const LayerSpec& other) const = 0;

    LayerDescription description;
  };
  template <class Spec>
  struct Held : Any {
    explicit Held(Spec given) : spec(std::move(given)) {}
    // It returns a Layer. Written so, it needs Var only where a family instantiates it.
    auto build(const Builder& builder) const
        -> decltype(std::declval<Spec>().build(builder)) override {
      return spec.build(builder);
    }
    bool equals(const LayerSpec& other) const override {
      const Spec* theirs = other.as<Spec>();
      return theirs != nullptr && *theirs == spec;
    }

    Spec spec;
  };

  explicit LayerSpec(std::shared_ptr<Any> held) : held_(std::move(held)) {}

  std::shared_ptr<Any> held_;
};

}  // namespace weft
