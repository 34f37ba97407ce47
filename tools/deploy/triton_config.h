// config.pbtxt. One that is there keeps all that the new version and the options leave alone.
#pragma once

#include <map>

#include "tools/deploy/text_proto.h"
#include "tools/deploy/triton.h"

namespace recfuse {

// What is not given stays as it is.
struct TritonSettings {
  std::optional<c10::Device> device;
  std::optional<int> instances;
  std::optional<int> threads;
  std::optional<bool> sharesWeights;
  std::optional<int> maxBatch;
  std::optional<bool> packs;
};

class TritonConfig {
 public:
  // `text` is empty for a new one. Raises Error if it cannot be read, or set as asked.
  TritonConfig(const std::string& text, const TritonSettings& settings);

  c10::Device device() const;
  bool batches() const;
  bool packs() const { return packs_; }

  // Returns whether clients of the earlier versions must change.
  bool setPorts(const TritonModel& model);
  // Returns the names and bytes of the files for warmup/. An empty request turns the warm-up off.
  std::map<std::string, std::string> setWarmUp(const TritonModel& model, const Tensors& request);

  const std::string& text() const { return proto_.text(); }

 private:
  const TextField& root() const { return proto_.root(); }
  void setInGroup(std::string_view name, const std::string& statement);
  void setParameter(std::string_view key, const std::string& value);
  bool fits(const TextField& entry, const Port& port) const;
  void replacePorts(std::string_view kind, const std::vector<Port>& ports);

  TextProto proto_;
  bool isNew_;
  bool packs_ = false;
};

}  // namespace recfuse
