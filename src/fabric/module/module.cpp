#include "core/error.h"
#include "fabric/discovery/survey.h"

void weft_fabric_module(std::vector<weft::Nic>& nics) {
  using namespace weft::fabric;
  const Survey survey;
  for (const auto& [nic, offers] : survey.adapters()) {
    nics.push_back(nic);
    try {
      for (const int offer : offers) {
        const Domain domain(survey.info(offer));
        const Endpoint trial(domain);
      }
    } catch (const weft::Error& error) {
      nics.back().fault = error.what();
    }
  }
}
