// Shares work out among torch's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace {

// Runs tasks 0..count on up to `team` threads, each of which takes the next task as it falls free.
// Each has a worker. Those are made beforehand, since an exception must not leave an OpenMP region.
template <class Worker, class Run, class... Arguments>
void run_tasks(int64_t team, int64_t count, Run run, const Arguments&... of_worker) {
  const int64_t threads = std::max<int64_t>(1, std::min(team, count));
  std::vector<Worker> workers;
  workers.reserve(threads);
  for (int64_t i = 0; i < threads; ++i) workers.emplace_back(of_worker...);
  std::atomic<int64_t> next_worker{0}, next_task{0};
  // Always the whole team: OpenMP ends and restarts threads whenever a team's size changes.
#pragma omp parallel num_threads(team) if (threads > 1)
  if (const int64_t mine = next_worker++; mine < threads)
    for (int64_t task; (task = next_task++) < count;) run(workers[mine], task);
}

}  // namespace
