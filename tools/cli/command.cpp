#include "tools/cli/command.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include "runtime/requests.h"

namespace recfuse::cli {

void showProgress(std::string_view text) {
  if (isatty(STDERR_FILENO) != 0)
    fmt::print(stderr, "\r\033[K{}{}", text, text.empty() ? "" : "...");
}

Command::Command(CLI::App& app) : app_(app) {
  app.add_option("--load", libraries_, "A library of ops that the model needs; may be repeated")
      ->type_name("LIB")
      ->allow_extra_args(false);
  app.add_flag("--json", json_, "Print JSON instead of text");
}

int Command::execute() {
  for (const std::string& library : libraries_) loadOpLibrary(library);
  return run();
}

void Command::addInputs() {
  app_.add_option("--inputs", inputs_, "Sample requests: a torch.save'd list of argument tuples")
      ->type_name("REQUESTS.pt");
}

void Command::addDevice() {
  app_.add_option("--device", device_, "Where to run the requests: cpu, cuda or cuda:N")
      ->capture_default_str();
}

void Command::addRewriteOptions() {
  app_.add_flag("--stock-ops", rewrite_.stockOps,
                "Emit no recfuse op, for a server that cannot load the plugin");
  app_.add_flag("--exact", rewrite_.exact, "Leave out the passes that may round in another way");
  app_.add_option("--precision", precision_, "Of the layers: float32, bfloat16 or int8")
      ->capture_default_str();
  app_.add_option("--tolerance", rewrite_.tolerance,
                  "With --precision, the most that a result may change on the samples; by default, "
                  "15% of its spread");
  app_.add_option("--passes", rewrite_.passes, "Run only these passes")
      ->delimiter(',')
      ->type_name("A,B")
      ->allow_extra_args(false);
  app_.add_option("--skip", rewrite_.skip, "Skip these passes")
      ->delimiter(',')
      ->type_name("A,B")
      ->allow_extra_args(false);
  app_.add_option("--preserve", rewrite_.preserve, "Attributes that the server will set")
      ->delimiter(',')
      ->type_name("A,B.C")
      ->allow_extra_args(false);
  app_.footer(fmt::format("Passes, in order:\n  {}", fmt::join(passNames(), "\n  ")));
}

void Command::refuseToReplaceInputs(const std::filesystem::path& output,
                                    std::vector<std::string> others) const {
  others.push_back(inputs_);
  others.insert(others.end(), libraries_.begin(), libraries_.end());
  for (const std::string& input : others) {
    std::error_code absent;
    if (std::filesystem::equivalent(output, input, absent)) {
      throw Error(fmt::format("{}: would replace the input {}. Name another output.",
                              output.string(), input));
    }
  }
}

std::filesystem::path Command::torchScriptFile(const std::string& path) {
  showProgress("loading " + path);
  if (!isExportedProgram(path)) return path;
  return lowered_.try_emplace(path, path, libraries_).first->second.model();
}

ModelFile Command::load(const std::string& path, c10::Device device) {
  ModelFile model = loadModel(torchScriptFile(path), device);
  if (model.savedOnCuda && device.is_cpu()) {
    showProgress("");
    fmt::print(stderr,
               "recfuse: {} was saved on CUDA, and is read onto the CPU. Load a rewritten model "
               "with map_location to serve it on a GPU.\n",
               path);
  }
  return model;
}

std::vector<Request> Command::requestsFor(const torch::jit::Module& module) const {
  if (app_.count("--inputs") > 0) return loadRequests(inputs_, module);
  for (const auto& [path, lowered] : lowered_) {
    if (const auto example = lowered.example()) return loadRequests(*example, module);
  }
  return {};
}

std::vector<Request> Command::someRequestsFor(const torch::jit::Module& module) const {
  std::vector<Request> requests = requestsFor(module);
  if (requests.empty()) throw Error("--inputs is required. Give it a file of sample requests.");
  return requests;
}

c10::Device Command::device() const {
  try {
    return {device_};
  } catch (const c10::Error&) {
    throw Error(fmt::format("'{}' is not a device. Use cpu, cuda or cuda:N.", device_));
  }
}

OptimizeOptions Command::rewriteOptions(const torch::jit::Module& module) const {
  OptimizeOptions options = rewrite_;
  options.precision = parsePrecision(precision_);
  options.samples = requestsFor(module);
  options.onStep = showProgress;
  return options;
}

void Command::show(const Json& result, const std::function<void(const Json&)>& print) const {
  showProgress("");
  json_ ? fmt::print("{}\n", dump(result, 2)) : print(result);
}

}  // namespace recfuse::cli
