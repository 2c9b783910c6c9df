#include "deploy/slurm.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/shell.h"
#include "deploy/manifest.h"

namespace weft::deploy {
namespace {

// Slurm may send the signal this much earlier than it is asked to.
constexpr int64_t kSignalSlack = 60;

// Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S.
int64_t seconds_in(std::string_view time) {
  std::vector<int64_t> numbers;
  std::string marks;
  for (const char* at = time.begin();; marks += *at++) {
    uint32_t number = 0;
    const auto [end, error] = std::from_chars(at, time.end(), number);
    if (error != std::errc()) marks = "?";
    numbers.push_back(number);
    if (at = end; at == time.end()) break;
  }
  constexpr int64_t kUnits[] = {86400, 3600, 60, 1};
  constexpr std::pair<std::string_view, int> kFirstUnit[] = {{"", 2},  {":", 2},  {"::", 1},
                                                             {"-", 0}, {"-:", 0}, {"-::", 0}};
  for (const auto& [form, first] : kFirstUnit) {
    if (form != marks) continue;
    int64_t seconds = 0;
    for (size_t i = 0; i < numbers.size(); ++i) seconds += numbers[i] * kUnits[first + i];
    return seconds;
  }
  refuse("--time {:?}: write minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS.", time);
}

std::string directives(const ClusterJob& job, const SlurmOptions& options) {
  if (seconds_in(options.time) <= job.grace + kSignalSlack) {
    refuse("--time {} leaves nothing to train in, with --grace {}. Ask for more than {} seconds.",
           options.time, job.grace, job.grace + kSignalSlack);
  }
  std::string text;
  const auto add = [&](std::string_view name, const auto& value) {
    const std::string word = fmt::to_string(value);
    if (word.empty()) return;
    require_word(name, word);
    text += fmt::format("#SBATCH {}={}\n", name, word);
  };
  add("--job-name", job.name);
  add("--partition", options.partition);
  add("--account", options.account);
  add("--nodes", job.nodes);
  add("--ntasks-per-node", job.has_ranks ? job.ranks : 1);
  if (job.gpus() > 0) add("--gpus-per-node", job.gpus());
  add("--cpus-per-task", job.cpus_per_rank());
  add("--mem", fmt::format("{}G", job.memory_gib));
  add("--time", options.time);
  add("--signal", fmt::format("B:USR1@{}", job.grace));
  add("--output", "%x-%j.log");
  add("--open-mode", "append");
  return text + "#SBATCH --requeue\n";
}

// The folder to mount in a container, which by default sees only the current folder. Its own files
// are lost at each restart, so --out is mounted unless it is visible already.
std::string folder_to_mount(const ClusterJob& job) {
  const std::string out = job.out.lexically_normal();
  const bool leaves = (out + "/").starts_with("../");
  if (job.image.empty() || (job.out.is_relative() && !leaves)) return "";
  if (leaves || out.find_first_of(",: \t\n\\") != std::string::npos) {
    refuse(
        "--out {:?} can't be mounted in a container. Give a path in the current folder, or an "
        "absolute one without spaces, commas or colons.",
        job.out.string());
  }
  return shell_word(out);
}

std::string srun_command(const ClusterJob& job) {
  const std::string out = folder_to_mount(job);
  std::string text = fmt::format("srun --cpus-per-task={}", job.cpus_per_rank());
  if (job.device != "cuda" && job.has_ranks) text += " --mpi=pmix";
  if (!job.has_ranks) text += " --label";
  if (job.image.ends_with(".sif")) {
    text += fmt::format(" apptainer exec{}{} {}", job.device == "cuda" ? " --nv" : "",
                        out.empty() ? "" : " --bind " + out, shell_word(job.image));
  } else if (!job.image.empty()) {  // Through Pyxis.
    text += fmt::format(R"( --container-image={} \
  --container-mounts="$PWD:$PWD${{WEFT_MOUNTS:+,$WEFT_MOUNTS}}"{} --container-workdir="$PWD")",
                        shell_word(job.image), out.empty() ? "" : fmt::format(",{0}:{0}", out));
  }
  text += " weft";
  for (const std::string& word : job.arguments)
    text += (word.starts_with("--") ? " \\\n  " : " ") + shell_word(word);
  return text;
}

}  // namespace

std::string slurm_script(const ClusterJob& job, const SlurmOptions& options) {
  std::string setup;
  for (const auto& [name, value] : job.environment)
    setup += fmt::format("export {}={}\n", name, shell_word(value));
  for (const std::string& name : job.secrets)
    setup += fmt::format(": \"${{{0}:?export it before running sbatch}}\"\n", name);
  if (const std::string out = folder_to_mount(job); !out.empty())
    setup += fmt::format("mkdir -p {} || exit\n", out);
  return fmt::format(R"sh(#!/bin/bash
{directives}
{summary}set -u
WEFT_JOB_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export WEFT_JOB_TOKEN
{setup}
# Shortly before the time limit, the ranks are told to save. Signalling srun would kill them.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# When Slurm ends the job, it tells the ranks itself. This script stays until they are done.
is_ended=0
trap 'is_ended=1' TERM

{srun} &
step=$!
# A signal ends the wait early.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# A time limit, a preemption and a node's fault all give another turn. Bad input, status 2, doesn't.
if ((!is_ended && status != 0 && status != 2 && ${{SLURM_RESTART_COUNT:-0}} < {restarts})); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
)sh",
                     fmt::arg("directives", directives(job, options)),
                     fmt::arg("summary", as_comment(job.summary())), fmt::arg("setup", setup),
                     fmt::arg("srun", srun_command(job)), fmt::arg("restarts", job.restarts));
}

}  // namespace weft::deploy
