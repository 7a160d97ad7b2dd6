// Threads that the caller has already started, and that all enter the library at once, as ggml's
// do. They spin while they wait, as such threads do between calls.

#include <atomic>
#include <thread>

#include "runtime/threads.hpp"

namespace attention {
namespace {

// All zeros between calls, but for `round`.
struct Meeting {
  std::atomic<int> arrived, left;
  std::atomic<bool> is_over;
  std::atomic<unsigned> round;  // odd while a job is on offer
  std::atomic<int> working;     // of the followers
  Job job;
  void* argument;
  Outcome outcome;
};
static_assert(sizeof(Meeting) <= sizeof(ca_team) && alignof(Meeting) <= alignof(ca_team));

// Yields after a while, in case the thread that it waits for needs this CPU.
void relax(int& spins) {
  if (++spins > 2000) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

void follow(Meeting& meeting, int thread) {
  unsigned served = 0;
  for (int spins = 0; !meeting.is_over; relax(spins)) {
    const unsigned round = meeting.round;
    if (round % 2 == 0 || round == served) continue;
    ++meeting.working;
    if (meeting.round == round) meeting.job(meeting.argument, thread);  // unless it has just closed
    --meeting.working;
    served = round;
    spins = 0;
  }
}

}  // namespace

void run_on_team(void* team, std::int32_t, Job job, void* argument) noexcept {
  Meeting& meeting = *static_cast<Meeting*>(team);
  meeting.job = job;
  meeting.argument = argument;
  ++meeting.round;
  job(argument, 0);
  ++meeting.round;
  for (int spins = 0; meeting.working;) relax(spins);
}

void meet(ca_team& team, int count, Outcome& outcome, FunctionRef<void()> lead) noexcept {
  Meeting& meeting = reinterpret_cast<Meeting&>(team);
  if (const int thread = meeting.arrived++; thread == 0) {
    lead();
    meeting.outcome.status = outcome.status;
    if (outcome.status != CA_OK) meeting.outcome = outcome;
    meeting.is_over = true;
  } else {
    follow(meeting, thread);
    outcome.status = meeting.outcome.status;
    if (outcome.status != CA_OK) outcome = meeting.outcome;
  }
  if (++meeting.left < count) return;
  meeting.is_over = false;
  meeting.arrived = meeting.left = 0;
}

}  // namespace attention
