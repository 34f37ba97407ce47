"""Plants one fault at a time, and checks that the campaign finds it.

Each is compiled into a copy of the libraries. The sources and the build stay as they are.
Arguments choose the faults whose files start with them.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build"


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str


FAULTS = [
    Fault(
        "passes/cleanup/drop_profiler_ranges.cpp",
        "return {end, node};",
        "return {end, node, end->prev()};",
    ),
    Fault("passes/specializer/merge.cpp", "pairingHolds_ = false;", "pairingHolds_ = true;"),
    Fault("passes/specializer/arguments.cpp", "setField(real, slot, item);", ""),
    Fault("passes/pipeline.cpp", "state.noteWrite(*tensor);", "(void)0;"),
    Fault("passes/cleanup/remove_dead_code.cpp", "facts.cannotRaise(node)", "(&facts != nullptr)"),
    Fault(
        "passes/cleanup/merge_duplicates.cpp",
        "aliases_.isUnchangedBetween(input, found->second, node)",
        "input != nullptr",
    ),
    Fault("passes/cleanup/hoist_invariants.cpp", "rewriter.facts.cannotRaise(node)", "true"),
    Fault(
        "passes/fusions/lookup/expose_lookups.cpp",
        "{-1, std::ssize(pieces), first->first}",
        "{-1, first->first, std::ssize(pieces)}",
    ),
    Fault(
        "passes/fusions/regroup/combine_regroupings.cpp",
        "regrouping.cast = dtype;",
        "regrouping.cast = std::nullopt;",
    ),
    Fault(
        "passes/fusions/regroup/cache_keyed_regroup.cpp", "planner->input(3)", "planner->input(1)"
    ),
    Fault(
        "passes/fusions/jagged/features.cpp",
        "std::min<int64_t>(rows, INT32_MAX)",
        "std::min<int64_t>(rows + 1, INT32_MAX)",
    ),
    Fault(
        "passes/fusions/lookup/drop_masks.cpp",
        "places == mask_",
        "!constantTensor(index->input(0))",
    ),
    Fault("passes/fusions/jagged/fuse_ranges.cpp", "maxLength = clip->input(1);", ""),
    Fault(
        "passes/fusions/jagged/fuse_jagged_permute.cpp",
        "plan_.offsets = scan->spec;",
        "plan_.offsets = ScanSpec{scan->spec.kind};",
    ),
    Fault(
        "passes/fusions/offsets/fuse_offsets.cpp",
        "OffsetsPlan{{match->spec}}",
        "OffsetsPlan{{{match->spec.kind}}}",
    ),
    Fault(
        "passes/fusions/lookup/fuse_lookups.cpp",
        "!rewriter_.aliases.canMove(lookup, anchor_)",
        "false",
    ),
    Fault(
        "passes/fusions/quantized/fuse_quantized_lookups.cpp",
        "return checkCanPass(node, rewriter_);",
        "return true;",
    ),
    Fault(
        "passes/fusions/quantized/table_batches.cpp",
        "return feedsOnlyMatch(output);",
        "return output != nullptr;",
    ),
    Fault(
        "passes/fusions/independent_groups.cpp",
        "aliases.canMove(member.node, place)",
        "member.node->owningBlock() == place->owningBlock()",
    ),
    Fault(
        "passes/fusions/request/gather_dict_reads.cpp",
        "rewriter.aliases.canMove(read, list)",
        "true",
    ),
    Fault("passes/fusions/request/wrap_method_calls.cpp", "    rewriter.retire(call);", ""),
    # Following the weights: a write, a write through an alias, a new tensor, a step, an integer.
    Fault("ops/weights/module_watch.cpp", "current_version() == *version_", "enabled()"),
    Fault(
        "passes/module/follow_weights.cpp",
        "if (own == source) continue;",
        "continue;",
    ),
    Fault("ops/weights/module_watch.cpp", "addressOf(now[slot.index]) == slot.value", "true"),
    Fault(
        "ops/weights/weight_steps.cpp",
        "changed[*result.entry] = stale;",
        "changed[*result.entry] = false;",
    ),
    Fault(
        "ops/weights/weights_snapshot.cpp", "digestOfElements(entries_[entry]) != digest", "false"
    ),
    # The guard: presence, text, dtype, sizes, and its twin in stock ops.
    Fault(
        "ops/request/request_probe.cpp",
        "(values[i] != nullptr) == (part.presence == Presence::Absent)",
        "values[i] == nullptr && part.presence != Presence::Absent",
    ),
    Fault("ops/request/request_probe.cpp", "value.toStringRef() == *part.text", "true"),
    Fault(
        "ops/request/request_probe.cpp",
        "(part.dtypes & dtypeBit(tensor.scalar_type())) != 0",
        "true",
    ),
    Fault(
        "ops/request/request_probe.cpp", "return firstMissOfSizes(values);", "return std::nullopt;"
    ),
    Fault("passes/module/emit_guard.cpp", "    checkConditions();", ""),
    Fault("ops/rows/optimize/fuse_into_products.cpp", "readers[input] == 1", "readers[input] < 3"),
    Fault(
        "ops/rows/optimize/mask_products.cpp",
        "*this == other ? other : Demand{Kind::All}",
        "*this == other ? other : *this",
    ),
    Fault("ops/rows/optimize/split_products.cpp", "{0, row, -1}", "{0, row, 1}"),
    Fault("ops/rows/optimize/dependence.cpp", "(position == 0) ? 1 : 0", "(position == 0) ? 0 : 1"),
    Fault(
        "ops/rows/optimize/sink_repeats.cpp",
        "value_or(true) && needed",
        "value_or(false) || needed",
    ),
    # Attention, windows, recurrence and scoring.
    Fault("ops/rows/optimize/push_takes.cpp", "{first, literal}", "{literal, literal}"),
    Fault(
        "ops/rows/optimize/fuse_attention.cpp",
        "if (holdsAt(1) == (form->key < 0)) node.ifLater = Interval::at(holdsAt(1) ? 1 : 0);",
        "node.ifLater = Interval::at(form->key < 0 ? 1 : 0);",
    ),
    Fault(
        "ops/rows/optimize/fuse_scoring.cpp", "best_.ifSeen = scatter->value;", "best_.ifSeen = 0;"
    ),
    Fault("ops/rows/optimize/skip_hidden.cpp", "value.mayRaise() || sums(0)", "value.mayRaise()"),
    Fault(
        "ops/rows/optimize/skip_hidden.cpp",
        "return causal_->contains(id);",
        "return window_.hiding[id] = -INFINITY;",
    ),
    Fault("ops/rows/optimize/magnitudes.cpp", "  limited.insert(id);\n  return", "  return"),
    Fault(
        "ops/rows/cpu/sequences/attention.cpp", "skips && !(lowest", "false && skips && !(lowest"
    ),
    Fault(
        "ops/rows/cpu/stage_walks.cpp",
        "if (!window.holds({position, position + 1}))",
        "if (window.size() < 0)",
    ),
    Fault("ops/rows/optimize/magnitudes.cpp", "return NAN;", "return 0;"),
    Fault("ops/rows/optimize/merge_products.cpp", "(isZero(1) || isZero(2))", "true"),
    Fault("ops/rows/optimize/resize_pads.cpp", "Operation::Less", "Operation::AtMost"),
    Fault(
        "ops/rows/optimize/fold_factors.cpp",
        "operandOf(columns[i], *side)",
        "operandOf(columns[0], *side)",
    ),
    Fault("ops/rows/import/sizes.cpp", "fix(a.isFixed() ? b : a);", ""),
    Fault("ops/rows/ir/binding.cpp", "if (!areInTable) return kBadId;", ""),
    Fault(
        "ops/rows/cpu/packs.cpp", "at::cat({source(own.mean),", "at::cat({source(own.mean).neg(),"
    ),
    # Rounded products: pairs that saturate, and two wrong scales.
    Fault("ops/rows/cpu/rounded_packs.cpp", "pairs.abs_()", "pairs.zero_()"),
    Fault(
        "ops/rows/cpu/rounded_packs.cpp",
        "floats(scales)",
        "floats(takesBytes(dot) ? scales.mul(1.05) : scales)",
    ),
    Fault(
        "ops/rows/cpu/rounded_packs.cpp",
        "constant_pad_nd(factors,",
        "constant_pad_nd(factors.mul(1.01),",
    ),
    Fault("passes/analysis/writes.cpp", "return hasOneReader(target) &&", "return"),
]


def commands_for(target):
    return subprocess.check_output(
        ["ninja", "-t", "commands", target], cwd=BUILD, text=True
    ).splitlines()


def unit_holding(source):
    """The unity file that includes the source, with the command that compiles it."""
    for command in commands_for("lib/librecfuse_rewrite.so"):
        unit = Path(command.split()[-1])
        if unit.suffix == ".cxx" and f'"{source}"' in unit.read_text():
            return unit, command
    sys.exit(f"no unity file in {BUILD} includes {source}")


def plant(fault, folder):
    """Replaces the file's whole unit, since its neighbours there inline its functions."""
    shutil.copytree(BUILD / "lib", folder / "lib")
    source, faulty = ROOT / fault.file, folder / "fault.cpp"
    faulty.write_text(source.read_text().replace(fault.right, fault.wrong))
    unit, compile_unit = unit_holding(source)
    (folder / "unit.cpp").write_text(unit.read_text().replace(str(source), str(faulty)))
    steps = [f"{compile_unit.split(' -MD ')[0]} -w -O1 -c {folder}/unit.cpp -o {folder}/unit.o"]
    # Both libraries have a copy of some units, and a right one would hide the fault in the other.
    right = f"{unit.relative_to(BUILD)}.o"
    for library in ("lib/librecfuse.so", "lib/librecfuse_rewrite.so"):
        link = commands_for(library)[-1]
        if right in link:
            link = link.replace(right, f"{folder}/unit.o")
            steps.append(link.replace(f"-o {library}", f"-o {folder / library}"))
    subprocess.run(" && ".join(steps), shell=True, cwd=BUILD, check=True)


def first_failing_seed(arguments, **environment):
    command = [sys.executable, "-m", "differential.campaign", *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if found := re.match(r"seed (\d+)", result.stdout):
        return found[1]
    result.check_returncode()
    return None


def is_caught(fault):
    with tempfile.TemporaryDirectory() as folder:
        plant(fault, Path(folder))
        seed = first_failing_seed(
            ["--programs", "3000"],
            RECFUSE_BUILD_DIR=folder,
            LD_LIBRARY_PATH=f"{folder}/lib",
        )
    # With its neighbours, which a crash may be due to.
    if seed and first_failing_seed(["--first-seed", seed, "--programs", "4"]):
        sys.exit(f"seed {seed} fails without a fault too. Fix that first.")
    print(
        f"{fault.file}: {fault.right.strip()}: {f'seed {seed}' if seed else 'MISSED'}", flush=True
    )
    return seed is not None


if __name__ == "__main__":
    chosen = [fault for fault in FAULTS if fault.file.startswith(tuple(sys.argv[1:]) or "")]
    missed = [fault for fault in chosen if not is_caught(fault)]
    print(f"{len(chosen) - len(missed)} passed, {len(missed)} failed")
    sys.exit(1 if missed else 0)
