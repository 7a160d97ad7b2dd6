/* Two calls take turns on one thread, under a parallel-for that parks its fiber while it waits. */
#include <causal_attention.h>
#include <stdio.h>
#include <ucontext.h>

enum { HEADS = 4, TOKENS = 64, DIM = 64, COUNT = HEADS * TOKENS * DIM };
static ucontext_t home, fibers[2];
static char stacks[2][1 << 20];
static float ones[COUNT], out[2][COUNT];
static int is_done[2];

static void run(void* fiber, int32_t n, void (*job)(void*, int32_t), void* argument) {
  swapcontext(fiber, &home);
  while (n--) job(argument, n);
}

static void attend(int i) {
  ca_threads threads = {.size = sizeof threads, .count = 2, .run = run, .context = &fibers[i]};
  ca_call call = {.size = sizeof call};
  call.q = call.k = call.v = call.out = ca_contiguous(ones, CA_FLOAT32, 1, HEADS, TOKENS, DIM);
  call.out.data = out[i];
  const ca_status status = ca_forward(&call, &threads);
  printf("%d %.3f\n", status, out[i][COUNT - 1]);
  is_done[i] = 1;
}

int main(void) {
  for (int i = 0; i < COUNT; ++i) ones[i] = 1;
  for (int i = 0; i < 2; ++i) {
    getcontext(&fibers[i]);
    fibers[i].uc_stack.ss_sp = stacks[i];
    fibers[i].uc_stack.ss_size = sizeof stacks[i];
    fibers[i].uc_link = &home;
    makecontext(&fibers[i], (void (*)(void))attend, 1, i);
  }
  for (int i = 0; !is_done[0] || !is_done[1]; i = !i) {
    if (!is_done[i]) swapcontext(&home, &fibers[i]);
  }
  return 0;
}
