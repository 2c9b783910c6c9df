#include "report/report.h"

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"

namespace weft::cli {
namespace {

class Report : public Command {
 public:
  void declare(Options& options) override {
    options.add("folders", &folders_, "The --out folders of train, plan or simulate").required();
    options.add("--out", &out_, "The HTML file");
  }

  int run() override {
    if (const Path kind = Path(out_).extension(); kind != ".html" && kind != ".htm")
      refuse("--out {}: name a file that ends in .html.", out_);
    require_replaceable(out_, {report::page_opening()}, "a report of weft's");
    const Json gathered = report::gather(folders_);
    make_folder(std::filesystem::absolute(out_).parent_path());
    write_file(out_, report::make_page(gathered));
    print({{"out", out_}, {"runs", gathered["runs"].size()}, {"plans", gathered["plans"].size()}},
          out_);
    return 0;
  }

 private:
  std::vector<std::string> folders_;
  std::string out_ = "report.html";
};

}  // namespace

std::unique_ptr<Command> report_command() { return std::make_unique<Report>(); }

}  // namespace weft::cli
