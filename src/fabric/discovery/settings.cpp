#include "fabric/discovery/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "core/error.h"

namespace weft::fabric {
namespace {

std::string text_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

template <class T>
std::optional<T> number_variable(const char* name, T least, T most) {
  const std::string text = text_variable(name);
  if (text.empty()) return std::nullopt;
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end != '\0' || !(value >= least && value <= most)) {
    refuse("{} is \"{}\". Give a {}number from {} to {}, or unset it.", name, text,
           std::is_integral_v<T> ? "whole " : "", least, most);
  }
  return value;
}

}  // namespace

Settings Settings::from_environment() {
  const auto read = []<class T>(const char* name, T& value, T least, T most) {
    value = number_variable(name, least, most).value_or(value);
  };
  const auto read_switch = [](const char* name, bool& value) {
    value = number_variable(name, 0, 1).value_or(value) == 1;
  };
  Settings settings = {.interfaces = text_variable("WEFT_NET_INTERFACES"),
                       .socket_interfaces = text_variable("NCCL_SOCKET_IFNAME"),
                       .rails = number_variable("WEFT_NET_RAILS", 1, kMostLanes),
                       .connections = number_variable("WEFT_NET_CONNECTIONS", 1, kMostLanes)};
  read("WEFT_NET_COPIES", settings.copies, 1, 16);
  read("WEFT_NET_TIMEOUT", settings.timeout_seconds, 0.2, 1e6);
  read_switch("WEFT_NET_GPU_MEMORY", settings.gpu_memory);
  read_switch("WEFT_NET_DMA_BUF", settings.dma_buf);
  read_switch("WEFT_NET_DOMAIN_PER_THREAD", settings.domain_per_thread);
  return settings;
}

bool admits(std::string_view filter, std::string_view name) {
  if (filter.empty()) return true;
  const auto take = [&](char mark) {
    const bool marked = filter.starts_with(mark);
    filter.remove_prefix(marked ? 1 : 0);
    return marked;
  };
  const bool excludes = take('^');
  const bool whole = take('=');
  while (!filter.empty()) {
    const std::string_view entry = filter.substr(0, filter.find_first_of(", "));
    if (!entry.empty() && (whole ? name == entry : name.starts_with(entry))) return !excludes;
    filter.remove_prefix(std::min(entry.size() + 1, filter.size()));
  }
  return excludes;
}

}  // namespace weft::fabric
