/* The exercise of identity.txt, in C. docs/c-library.md says how to build it. */
#include <causal_attention.h>
#include <stdio.h>

enum { TOKENS = 2, DIM = 2 };

int main(void) {
  const float identity[TOKENS][DIM] = {{1, 0}, {0, 1}};
  float out[TOKENS][DIM];

  ca_call call = {0};
  call.size = sizeof call;
  call.q = call.k = call.v = ca_contiguous(identity, CA_FLOAT32, 1, 1, TOKENS, DIM);
  call.out = ca_contiguous(out, CA_FLOAT32, 1, 1, TOKENS, DIM);
  if (ca_forward(&call, NULL) != CA_OK) {
    fprintf(stderr, "%s\n", ca_message());
    return 1;
  }
  for (int row = 0; row < TOKENS; ++row) printf("[%.4f %.4f]\n", out[row][0], out[row][1]);
  return 0;
}
