#include "core/modules.h"

#include <dlfcn.h>
#include <link.h>

#include "core/error.h"
#include "core/files.h"

namespace weft {
namespace {

// The build folder or the installed prefix. This code is part of a program or a library that lies
// in its bin, lib or lib/weft.
Path prefix() {
  Dl_info info{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&prefix), &info, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const bool in_library = object != nullptr && *object->l_name != '\0';
  const Path own = std::filesystem::canonical(in_library ? object->l_name : "/proc/self/exe");
  const Path above = own.parent_path().parent_path();
  return own.parent_path().filename() == "weft" ? above.parent_path() : above;
}

Path module_folder() {
  const char* chosen = std::getenv("WEFT_MODULE_PATH");
  return chosen != nullptr ? chosen : prefix() / "lib/weft";
}

}  // namespace

Path data_folder() { return prefix() / "share/weft"; }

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
