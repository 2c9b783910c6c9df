// Ministral: Mistral whose config.json says which layers have the window.

#include "model/families.h"

namespace weft {

ModelConfig read_ministral(const Settings& json) { return read_mistral(json); }

}  // namespace weft
