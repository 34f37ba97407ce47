#include <fmt/ranges.h>

#include "tools/cli/command.h"

namespace recfuse::cli {
namespace {

class TablesCommand final : public Command {
 public:
  explicit TablesCommand(CLI::App& app) : Command(app) {
    app.add_option("model", model_, "A TorchScript or .pt2 file")->required();
  }

 private:
  int run() override {
    show(toJson(tablesOf(load(model_).module)), print);
    return 0;
  }

  static void print(const Json& tables) {
    if (tables.empty()) return fmt::print("The model looks up no table.\n");
    size_t widest = std::string_view("name").size();
    for (const Json& table : tables)
      widest = std::max(widest, table["name"].get<std::string>().size());
    const auto printLine = [&](const auto& name, const auto& rows, const auto& width,
                               const auto& dtype, const auto& features) {
      fmt::print("{:<{}} {:>11} {:>6}  {:<8} {}\n", name, widest, rows, width, dtype, features);
    };
    printLine("name", "rows", "width", "dtype", "features");
    for (const Json& table : tables) {
      const std::vector<std::string> features = table["features"];
      printLine(table["name"].get<std::string>(), table["rows"].get<int64_t>(),
                table["width"].get<int64_t>(), table["dtype"].get<std::string>(),
                fmt::to_string(fmt::join(features, ", ")));
    }
  }

  std::string model_;
};

}  // namespace

std::unique_ptr<Command> addTables(CLI::App& app) {
  return std::make_unique<TablesCommand>(*app.add_subcommand(
      "tables", "List the embedding tables, by the names that an update takes"));
}

}  // namespace recfuse::cli
