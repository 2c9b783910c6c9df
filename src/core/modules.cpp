#include "core/modules.h"

#include <dlfcn.h>

#include "core/error.h"
#include "core/files.h"

namespace weft {
namespace {

// Both in the build folder and once installed, modules lie at ../lib/weft from the program.
Path module_folder() {
  if (const char* chosen = std::getenv("WEFT_MODULE_PATH")) return chosen;
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/weft";
}

}  // namespace

void* load_module(std::string_view name, const char* symbol, std::string_view needs) {
  const Path path = module_folder() / fmt::format("libweft-{}.so", name);
  if (!std::filesystem::exists(path)) {
    refuse("this build has no {} module ({} is missing). Install {}, and run ./run build again.",
           name, path.string(), needs);
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, symbol) : nullptr;
  if (entry == nullptr) {
    refuse(
        "the {} module can't be loaded: {}. Install that library, or add its folder to "
        "LD_LIBRARY_PATH.",
        name, dlerror());
  }
  return entry;
}

}  // namespace weft
