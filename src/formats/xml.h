#pragma once

// The little of XML that workbooks need, over Expat.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/input.h"

namespace weft {

// Names come without their namespaces.
struct XmlElement {
  std::string name;
  std::map<std::string, std::string> attributes;
  std::string text;
  std::vector<XmlElement> children;

  std::string attribute(const std::string& key) const;  // Or "".
  const XmlElement* child(std::string_view key) const;  // Or null.
};

// Yields each element called `name` in turn, so the whole document is never in memory.
using XmlElements = std::function<std::optional<XmlElement>()>;
XmlElements xml_elements(Input document, std::string name);

}  // namespace weft
