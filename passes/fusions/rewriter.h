// Every pass edits its graph through a Rewriter, which keeps the aliases true, removes what was
// replaced, and lets only a match that succeeds add to the guard.
#pragma once

#include "passes/analysis/aliases.h"
#include "passes/analysis/facts.h"
#include "passes/analysis/module_state.h"
#include "passes/fusions/settings.h"
#include "passes/ir/remarks.h"
#include "passes/specializer/recipes.h"

namespace recfuse {

// Serves one pass over one specialized version of a method.
class Rewriter {
 public:
  Rewriter(Graph& graph, Facts& facts, Remarks& remarks, const ModuleState& state,
           ConstantPool& constants, Recipes& recipes, const PassSettings& settings)
      : graph(graph),
        facts(facts),
        remarks(remarks),
        state(state),
        constants(constants),
        recipes(recipes),
        settings(settings),
        aliases(aliases_),
        aliases_(graph) {}
  Rewriter(const Rewriter&) = delete;
  Rewriter& operator=(const Rewriter&) = delete;

  // Calls `rewrite` on each node that is not retired. Where it returns false, it must have changed
  // nothing, and what it assumed is withdrawn.
  void tryEach(const std::function<bool(Node*)>& rewrite);

  void replace(c10::ArrayRef<Value*> old, c10::ArrayRef<Value*> fresh);
  // Another node now does their work, and raises their errors. They stay until the pass ends, and
  // after that only if something still uses them.
  void retire(c10::ArrayRef<Node*> nodes) { retired_.insert(nodes.begin(), nodes.end()); }
  bool isRetired(Node* node) const { return retired_.contains(node); }
  void finish();

  Graph& graph;
  Facts& facts;
  Remarks& remarks;
  const ModuleState& state;
  ConstantPool& constants;
  // A pass reads the elements of a constant only through this.
  Recipes& recipes;
  const PassSettings& settings;
  // Of the graph as the pass receives it.
  const Aliases& aliases;

 private:
  Aliases aliases_;
  std::unordered_set<Node*> retired_;
};

}  // namespace recfuse
