#include "grammar/string_formats.h"

namespace weft::grammar {
namespace {

using Formats = std::map<std::string_view, StringFormat>;

std::string ipv6_pattern() {
  const std::string group = "[0-9a-fA-F]{1,4}";
  const auto groups = [&](int least, int most) {
    return fmt::format("{0}(:{0}){{{1},{2}}}", group, least - 1, most - 1);
  };
  // All eight groups, or up to seven around a "::".
  std::string pattern = groups(8, 8);
  for (int before = 0; before <= 7; ++before) {
    pattern += "|" + (before > 0 ? groups(before, before) : "") + "::";
    if (before < 7) pattern += "(" + groups(1, 7 - before) + ")?";
  }
  return pattern;
}

Formats make_formats() {
  const std::string year = R"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]))";
  const std::string by_four = "(0[48]|[2468][048]|[13579][26])";
  const std::string date = "(" + year +
                           R"(-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)"
                           R"((0[13578]|1[02])-31)|(\d\d)" +
                           by_four + "|" + by_four + "00)-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  constexpr std::string_view kDuration =  // Each # is a number.
      "P((#Y(#M(#D)?)?|#M(#D)?|#D)(T(#H(#M(#S)?)?|#M(#S)?|#S))?|T(#H(#M(#S)?)?|#M(#S)?|#S)|#W)";
  std::string duration;
  for (const char letter : kDuration)
    duration += letter == '#' ? R"(\d{1,6})" : std::string(1, letter);

  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
  const std::string word = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*";
  const std::string host = "(" + word + R"(\.)*[a-zA-Z][a-zA-Z0-9]*(-[a-zA-Z0-9]+)*)";
  const std::string in_path = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*)";
  const std::string port = R"((:([1-9]\d{0,3}|[1-5]\d{4}))?)";
  const std::string uri = "[a-z][a-z0-9+.-]{0,15}://(" + host + "|" + octet + R"((\.)" + octet +
                          "){3})" + port + "([/?]" + in_path + ")?(#" + in_path + ")?";
  const auto uuid = [](std::string_view version, std::string_view variant) {
    return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", "[0-9a-fA-F]",
                       version, variant);
  };

  Formats formats = {
      {"date", {date}},
      {"time", {time}},
      {"date-time", {date + "T" + time}},
      {"duration", {duration}},
      {"email", {R"([\w%+'-]+(\.[\w%+'-]+)*@()" + word + R"(\.)+[a-zA-Z]{2,})", 254}},
      {"hostname", {label + R"((\.)" + label + ")*", 253}},
      {"ipv4", {octet + R"((\.)" + octet + "){3}"}},
      {"ipv6", {ipv6_pattern()}},
      {"uri", {uri}},
      {"url", {uri}},
      {"uuid", {uuid("[0-9a-fA-F]", "[0-9a-fA-F]")}},
      {"uuid4", {uuid("4", "[89abAB]")}}};
  for (auto& [name, format] : formats) format.pattern = "^(" + format.pattern + ")$";
  for (const char* name : {"binary", "password", "path"}) formats[name] = {};
  return formats;
}

}  // namespace

std::optional<StringFormat> StringFormat::named(std::string_view name) {
  static const Formats kFormats = make_formats();
  const auto found = kFormats.find(name);
  return found == kFormats.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace weft::grammar
