#pragma once

#include <filesystem>
#include <string_view>

namespace weft {

// Loads libweft-NAME.so, and finds `symbol` in it. `needs` is what to install if it wasn't built.
// Modules stay loaded: memory and exceptions that they made may outlive their other objects.
void* load_module(std::string_view name, const char* symbol, std::string_view needs);

// share/weft, which holds the presets.
std::filesystem::path data_folder();

}  // namespace weft
