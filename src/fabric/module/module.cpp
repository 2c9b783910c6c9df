#include "fabric/discovery/survey.h"

void weft_fabric_module(std::vector<weft::Nic>& nics) {
  for (const weft::fabric::Adapter& adapter : weft::fabric::Survey().adapters()) {
    nics.push_back(adapter.nic);
  }
}
