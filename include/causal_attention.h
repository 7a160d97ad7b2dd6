/* Causal attention on CPUs: out = softmax(q K^T * scale, with the future hidden) V.
 *
 * Clear a struct, set its `size`, and fill in what you need: every zero is a default. Later
 * releases add fields only at the end of a struct, so a built program keeps working with them.
 * Any thread may call any function at any time. docs/c-library.md is the guide. */
#ifndef CAUSAL_ATTENTION_H
#define CAUSAL_ATTENTION_H

#include <stddef.h>
#include <stdint.h>

#if !defined(CA_BUILDING)
#define CA_API
#elif defined(_WIN32)
#define CA_API __declspec(dllexport)
#else
#define CA_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ca_status {
  CA_OK,
  CA_INVALID,   /* the call was refused, and nothing was written */
  CA_NO_MEMORY, /* after this and the next, the results hold anything */
  CA_STOPPED    /* by `ca_threads.stop` */
} ca_status;

enum ca_type {
  CA_ABSENT,
  CA_FLOAT64,
  CA_FLOAT32,
  CA_FLOAT16,
  CA_BFLOAT16,
  CA_INT64,
  CA_INT32,
  CA_BOOL,         /* one byte */
  CA_LOWERED_MASK, /* made by `ca_lower_mask` */
  /* For k and v in ca_forward: ggml's types. A row is groups of 32 elements, end to end, and each
   * group begins with its scale. shape[3] counts elements, and strides[3] is ignored. */
  CA_Q8_0,
  CA_Q4_0
};

/* Element (a, b, c, d) lies at `data` plus each index times its stride, in bytes. An array of fewer
 * axes ends in axes of length 1. Inputs may have any strides and alignment. A result must not
 * overlap any other array, and its last axis must be contiguous. */
typedef struct ca_array {
  void* data;
  int32_t type; /* a ca_type */
  int64_t shape[4];
  int64_t strides[4];
} ca_array;

enum ca_precision {
  CA_PRECISION_AUTO,    /* HIGHEST if q, k and v all have 32 bits or more, and otherwise HIGH */
  CA_PRECISION_HIGHEST, /* every product in float32 or wider */
  CA_PRECISION_HIGH,    /* products in 16 bits, where that is faster */
  CA_PRECISION_MEDIUM   /* in 8 bits, where that is faster; HIGH in a call that has `stats` */
};

#define CA_ALL INT64_MAX

/* Sums are kept in float64 if q is float64, and otherwise in float32: the "sum type". */
typedef struct ca_call {
  size_t size; /* sizeof(ca_call) */

  ca_array q; /* (batch, heads, queries, dim), of any floating type */
  ca_array k; /* (batch, KV heads, keys, dim); the KV heads divide the heads */
  ca_array v; /* (batch, KV heads, keys, value dim) */

  ca_array out;   /* (batch, heads, queries, value dim), of q's type */
  ca_array lse;   /* optional: (batch, heads, queries), the log of softmax's denominator */
  ca_array stats; /* optional: (batch, heads, queries, 2), for ca_backward; both of the sum type */

  /* Query i stands at key i + keys - queries + shift. It sees a key if all of these allow it. */
  int64_t shift;
  int64_t ahead;      /* how many keys after its own it sees: 0 is causal, CA_ALL an encoder */
  int64_t window;     /* if not 0, it sees only so many keys up to and including its own */
  int64_t keep_first; /* so many first keys are exempt from `window` and `start` */
  ca_array start;     /* integers (batch or 1, queries): its first key, in place of `window` */
  ca_array stop;      /* likewise, the key after its last, in place of `ahead` */
  /* (batch, heads, queries, keys), where any length may be 1. Booleans, where true shows; floats,
   * where 0 shows and -infinity hides; or a lowered mask. Hidden tiles cost nothing. */
  ca_array mask;

  /* The steps from a dot product to a score, in order. The arrays hold floats. */
  const double* scale; /* NULL stands for 1 / sqrt(dim) */
  double softcap;      /* if not 0, the score becomes softcap * tanh(score / softcap) */
  ca_array alibi;      /* (batch or 1, heads): a slope, times the key's distance, is subtracted */
  ca_array bias;       /* shaped as `mask`, and added; -infinity hides */
  ca_array sinks;      /* (heads): the score of one more key, whose value is 0 */

  /* Sequences of unequal length, for ca_forward only. The arrays hold integers. */
  ca_array key_counts;   /* (sequences): each one's own number of keys */
  ca_array query_starts; /* (sequences + 1): q's one batch row holds all of them, end to end */
  /* With `pages`, k and v are a pool, (pages, KV heads, keys in a page, dim), and `key_counts` is
   * needed. Sequence s has pages[page_starts[s]] and those after it, up to the next one's. */
  ca_array pages;
  ca_array page_starts; /* (sequences + 1) */

  int32_t precision;    /* a ca_precision */
  const void* reserved; /* NULL */
} ca_call;

/* The gradients of a loss. The library overwrites those that it computes. */
typedef struct ca_gradients {
  size_t size; /* sizeof(ca_gradients) */

  ca_array out; /* given: shaped as the call's, of any floating type */
  ca_array lse; /* given, optional: of the sum type */

  ca_array q;     /* computed: as q */
  ca_array k, v;  /* computed: shaped as the call's, of the sum type, and aligned to it */
  ca_array sinks; /* likewise, optional */
  ca_array bias;  /* likewise, optional */
} ca_gradients;

/* Where threads meet. Clear it once; it serves any number of calls, one after another. */
typedef struct ca_team {
  int64_t opaque[48];
} ca_team;

/* Whose threads run a call. With neither `run` nor `team` they are the library's own, and so they
 * are if the whole struct is NULL. The threads change no bit of a result. */
typedef struct ca_threads {
  size_t size;   /* sizeof(ca_threads) */
  int32_t count; /* at most so many, up to 1,024; 0 stands for all CPUs */

  /* "Run this on n threads": calls job(argument, i) once for each i below n, and returns when all
   * have. They need not run at the same time, and some may be left out. */
  void (*run)(void* context, int32_t n, void (*job)(void* argument, int32_t i), void* argument);

  /* "I am one of `count` threads": each of them makes the same call, with the same team, and gets
   * the same status. All must have returned before any makes the team's next call. */
  ca_team* team;

  /* Every working thread asks this often, so it must be quick. Other than 0 ends the call. */
  int (*stop)(void* context);
  void* context;
} ca_threads;

/* Fills `out`, and `lse` and `stats` if they are given. A query that sees no key gets zeros. */
CA_API ca_status ca_forward(const ca_call* call, const ca_threads* threads);

/* Takes the call of a ca_forward that filled `out` and `stats`. */
CA_API ca_status ca_backward(const ca_call* call, const ca_gradients* gradients,
                             const ca_threads* threads);

/* Reads a dense mask once, for use in many calls. Its last axis must be as long as their keys.
 * `lowered` does not refer to `mask`, and lives until ca_free_mask. A team shares one. */
CA_API ca_status ca_lower_mask(const ca_array* mask, ca_array* lowered, const ca_threads* threads);
CA_API void ca_free_mask(ca_array* lowered);

/* Describes elements that follow each other in row-major order. */
CA_API ca_array ca_contiguous(const void* data, int32_t type, int64_t a, int64_t b, int64_t c,
                              int64_t d);

/* Why this thread's last failed call failed. */
CA_API const char* ca_message(void);

/* Such as "0.3.0". */
CA_API const char* ca_version(void);

/* Such as "avx2". NULL, with a message, if CAUSAL_ATTENTION_ISA names one that cannot run here. */
CA_API const char* ca_instruction_set(void);

/* For this project's own Python package. It changes with every release. */
CA_API const void* ca_private(void);

#ifdef __cplusplus
}
#endif

#endif
