// `nccl_program CASE RANKS` uses only NCCL and CUDA. `run` starts it with and without libsymfuse_nccl.so.

#include <cstdlib>
#include <map>

#include "cases.h"

struct Case {
  void (*play)(Job&);
  Driver driver;
  size_t bytes = 10 * MiB;
};

int main(int argc, char** argv) {
  const std::map<std::string, Case> cases = {
      {"collectives", {everyShape, Driver::Group, 20 * MiB}},
      {"threads", {everyShape, Driver::Threads, 20 * MiB}},
      {"each_once", {eachOnce, Driver::Group}},
      {"reductions", {otherReductions, Driver::Group}},
      {"premul", {preMultipliedSums, Driver::Group}},
      {"all_to_all", {allToAllInPlace, Driver::Group, 40 * MiB}},
      {"groups", {mixedGroups, Driver::Group}},
      {"groups_forked", {mixedGroups, Driver::Processes}},
      {"streams", {anyStream, Driver::Processes}},
      {"graphs", {graphs, Driver::Group}},
      {"registered", {registeredBuffers, Driver::Group}},
      {"registered_forked", {registeredBuffers, Driver::Processes}},
      {"init", {everyInit, Driver::Group}},
      {"grow", {grow, Driver::Threads}},
      {"grow_forked", {grow, Driver::Processes}},
      {"split", {splitAndShrink, Driver::Group}},
      {"split_forked", {splitAndShrink, Driver::Processes}},
      {"nonblocking", {nonBlocking, Driver::Group}},
      {"nonblocking_forked", {nonBlocking, Driver::Processes}},
      {"pending", {initBesideAReceive, Driver::Processes}},
      {"reset", {resetWithoutDestroy, Driver::Group}},
      {"abort", {abortStuckCall, Driver::Threads}},
      {"timeout", {missingRank, Driver::Threads}},
      {"mismatch", {ranksThatDisagree, Driver::Threads}},
      {"sharing", {sharingChild, Driver::Group}},
      {"sharing_forked", {sharingChild, Driver::Processes}},
      {"reproducible", {reproducibleSums, Driver::Group, 64 * MiB}},
      {"refusal", {refusalWithoutPeerAccess, Driver::Group}},
  };
  int ranks = argc == 3 ? std::atoi(argv[2]) : 0;
  // Averages are exact only for a power of two.
  if ((ranks != 2 && ranks != 4 && ranks != 8) || !cases.count(argv[1])) {
    std::string usage = "usage: nccl_program CASE 2|4|8, where the cases are";
    for (const auto& named : cases) usage += " " + named.first;
    fail(usage, 2);
  }
  const Case& chosen = cases.at(argv[1]);
  Job job(ranks, chosen.driver, chosen.bytes);
  chosen.play(job);
  step("all is right");
}
