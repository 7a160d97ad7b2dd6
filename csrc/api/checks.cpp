#include "api/checks.hpp"

#include "api/expect.hpp"
#include "key_set.hpp"

namespace attention {
namespace {

constexpr Index kMostDim = 1024, kAny = Expect::kAny;
constexpr Index kFar = Index{1} << 61;  // past every key, and a few such still add up

const Extras& extras_of(const ca_call& given) {
  static constexpr Extras kNone;
  return given.reserved ? *static_cast<const Extras*>(given.reserved) : kNone;
}

Stored read_stored(const ca_array& array, const Extras::Blocks& blocks, const char* name,
                   bool of_keys) {
  const Expect expect(array, name);
  if (is_grouped(static_cast<Type>(array.type)))
    return {
        expect.that(array.shape[3] % kGroupColumns == 0, "has a dim that is no multiple of 32")};
  if (blocks.element == Type::absent) return {expect.of_floats()};
  require(is_float(blocks.element) || is_quantised(blocks.element), name,
          "has blocks of a wrong type");
  Stored stored{expect};
  stored.type = blocks.element;
  stored.shape[2] *= kBlockKeys;
  stored.shape[3] = within(blocks.dim, 1, kMostDim, "the dim of a block");
  stored.block_bytes = BlockSize(stored, of_keys).bytes;
  stored.matrix_bytes = BlockSize(stored, of_keys).matrix_bytes;
  expect.of(Type::uint8).shaped({kAny, kAny, kAny, stored.block_bytes}).with_contiguous_rows();
  return stored;
}

void read_q_k_v(const ca_call& given, Call& call) {
  const Extras& extras = extras_of(given);
  Source& source = call.source;
  call.q = Expect(given.q, "q").of_floats();
  source.k = read_stored(given.k, extras.k_blocks, "k", true);
  source.v = read_stored(given.v, extras.v_blocks, "v", false);
  const auto [slabs, kv_heads, rows, dim] = source.k.shape;
  within(call.q.shape[3], 1, kMostDim, "the dim of q");
  within(source.v.shape[3], 0, kMostDim, "the dim of v");
  within(dim, call.dim(), call.dim(), "the dim of k");
  if (!kv_heads || call.q.shape[1] % kv_heads) {
    refuse("k", "has " + std::to_string(kv_heads) + " heads; expected a number that divides q's " +
                    std::to_string(call.q.shape[1]));
  }
  require(source.k.in_blocks() == source.v.in_blocks(), "v", "is laid out otherwise than k");
  Expect(given.v, "v").shaped({slabs, kv_heads, given.k.shape[2], kAny});
}

// Returns each sequence's count of keys, if the caller gave them.
Tensor read_source(const ca_call& given, Call& call) {
  read_q_k_v(given, call);
  const Extras& extras = extras_of(given);
  Source& source = call.source;
  const Index rows = source.k.shape[2];
  source.query_starts = Expect(given.query_starts, "query_starts", kOptional)
                            .that(call.q.shape[0] == 1, "needs a q of one batch row")
                            .rising_to(call.q.shape[2]);
  source.pages =
      Expect(given.pages, "pages", kOptional).shaped({kAny}).counting_to(source.k.shape[0] - 1);
  source.page_starts = Expect(given.page_starts, "page_starts", !source.pages)
                           .that(bool(source.pages), "needs pages")
                           .shaped({call.sequences() + 1})
                           .rising_to(source.pages.shape[0]);
  const Tensor counts = Expect(given.key_counts, "key_counts", !source.pages || extras.keys >= 0)
                            .shaped({call.sequences()})
                            .counting_to(source.pages ? Index{1} << 52 : rows);
  source.keys = extras.keys >= 0 ? extras.keys : source.pages ? 0 : rows;
  for (Index sequence = 0; counts && source.pages && sequence < call.sequences(); ++sequence)
    source.keys = std::max(source.keys, counts.integer(sequence));
  source.kept = within(extras.kept, 0, kFar, "the count of kept rows");
  source.dropped = within(extras.dropped, 0, kFar, "the count of dropped rows");
  require(!source.k.in_blocks() || (source.kept | source.dropped) % kBlockKeys == 0,
          "the placement", "splits a block");
  if (source.pages) return counts;
  Expect(given.k, "k").shaped({call.sequences(), kAny, kAny, kAny});
  const Index needed = std::max(
      {std::min(source.kept, source.keys), source.keys - source.dropped, Index{source.keys > 0}});
  require(needed <= rows, "k", "is smaller than its placement");
  return counts;
}

void check_pages_hold(const Source& source, Index sequence, Index keys) {
  const Index pages =
      source.page_starts.integer(sequence + 1) - source.page_starts.integer(sequence);
  if (keys <= 0 || (source.k.shape[2] && ceil_div(keys, source.k.shape[2]) <= pages)) return;
  refuse("sequence", std::to_string(sequence) + " has " + std::to_string(pages) +
                         " pages; expected enough for its " + std::to_string(keys) + " keys");
}

// Where sequences differ in length, so does the key at which each one's first query stands.
void spell_out_bounds(const Tensor& key_counts, CheckedCall& call) {
  Bounds& bounds = call.bounds;
  const Index batch = call.q.shape[0], queries = call.q.shape[2];
  const Tensor start = call.new_integers(batch, queries), stop = call.new_integers(batch, queries),
               position = call.new_integers(batch, queries);
  for (Index sequence = 0; sequence < call.sequences(); ++sequence) {
    const Index keys = key_counts ? key_counts.integer(sequence) : call.source.keys;
    const Index row = call.batch_row(sequence), first = call.first_query(sequence),
                end = first + call.queries(sequence);
    const Index moved = keys - end - (call.source.keys - queries);
    for (Index query = first; query < end; ++query) {
      const auto at = [&](const PerQuery& bound) {
        return bound(row, query) + (bound.array ? 0 : moved);
      };
      start.set(at(bounds.start), row, query);
      stop.set(std::min(at(bounds.stop), keys), row, query);
      position.set(at(bounds.position), row, query);
    }
  }
  bounds.start = {start}, bounds.stop = {stop}, bounds.position = {position};
}

void read_bounds(const ca_call& given, const Tensor& key_counts, CheckedCall& call) {
  const Extras& extras = extras_of(given);
  const Index batch = call.q.shape[0], heads = call.q.shape[1], queries = call.q.shape[2],
              keys = call.source.keys;
  const auto per_query = [&](const ca_array& array, const char* name, Index shift) -> PerQuery {
    return {Expect(array, name, kOptional).of_integers().shaped({batch, queries}, 1), shift};
  };
  const Index position = keys - queries + within(given.shift, -kFar, kFar, "shift");
  const Index ahead = std::min(within(given.ahead, 0, CA_ALL, "ahead"), kFar);
  const Index window =
      given.window ? std::min(within(given.window, 0, CA_ALL, "window"), kFar) : 2 * kFar;
  require(!given.window || given.start.type == CA_ABSENT, "window",
          "and start are both given; expected one");
  require(!given.ahead || given.stop.type == CA_ABSENT, "ahead",
          "and stop are both given; expected one");
  Bounds& bounds = call.bounds;
  bounds.start = per_query(given.start, "start", position - window + 1);
  bounds.stop = per_query(given.stop, "stop", position + ahead + 1);
  bounds.position = per_query(extras.position, "position", position);
  bounds.kept = within(given.keep_first, 0, CA_ALL, "keep_first");
  bounds.expiry = Expect(extras.expiry, "expiry", kOptional).of_integers().shaped({batch, keys}, 1);
  bounds.bits = Expect(extras.bits, "bits", extras.tiles.type == CA_ABSENT)
                    .of(Type::uint8)
                    .shaped({kAny, std::min<Index>(queries, kMaskTile), sizeof(KeySet)})
                    .that(extras.bits.shape[0] > kFullTile, "lacks the empty and the full kind")
                    .that(extras.bits.strides[2] == 1, "has gaps in a row");
  bounds.tiles =
      Expect(extras.tiles, "tiles", kOptional)
          .shaped({batch, heads, ceil_div(queries, kMaskTile), ceil_div(keys, kMaskTile)}, 2)
          .counting_to(bounds.bits.shape[0] - 1);
  if (key_counts || (call.source.query_starts && extras.keys < 0))
    spell_out_bounds(key_counts, call);

  for (Index sequence = 0; call.source.pages && sequence < call.sequences(); ++sequence) {
    const Index row = call.batch_row(sequence), first = call.first_query(sequence);
    Index end = key_counts ? key_counts.integer(sequence) : 0;
    for (Index query = first; query < first + call.queries(sequence); ++query)
      end = std::max(end, std::min(bounds.stop(row, query), keys));
    check_pages_hold(call.source, sequence, end);
  }
}

const Expect& as_mask(const Expect& mask) {
  const Type type = static_cast<const Tensor&>(mask).type;
  return mask.typed(type == Type::boolean || is_float(type) || type == Type::lowered_mask,
                    "bool or a floating type");
}

int read_precision(const ca_call& given, const Call& call) {
  const int asked = within(given.precision, CA_PRECISION_AUTO, CA_PRECISION_MEDIUM, "precision");
  const bool is_for_gradients = given.stats.type != CA_ABSENT;
  if (asked == CA_PRECISION_MEDIUM && is_for_gradients) return CA_PRECISION_HIGH;
  if (asked != CA_PRECISION_AUTO) return asked;
  const int least_bits =
      std::min({bits_of(call.q.type), bits_of(call.source.k.type), bits_of(call.source.v.type)});
  return least_bits < 32 ? CA_PRECISION_HIGH : CA_PRECISION_HIGHEST;
}

void read_inputs(const ca_call& given, CheckedCall& call) {
  read_bounds(given, read_source(given, call), call);
  const Extras& extras = extras_of(given);
  const auto [batch, heads, queries, dim] = call.q.shape;
  const Index keys = call.source.keys;
  const int broadcast = given.mask.type == CA_LOWERED_MASK ? 3 : 4;
  call.mask = as_mask(Expect(given.mask, "mask", kOptional))
                  .shaped({batch, heads, queries, keys}, broadcast);
  call.bias =
      Expect(given.bias, "bias", kOptional).of_floats().shaped({batch, heads, queries, keys}, 4);
  call.alibi = Expect(given.alibi, "alibi", kOptional).of_floats().shaped({batch, heads}, 1);
  call.slopes_scale_bias = call.alibi && extras.slopes_scale_bias;
  call.sinks = Expect(given.sinks, "sinks", kOptional).of_floats().shaped({heads});
  call.scale = given.scale ? *given.scale : 1 / std::sqrt(static_cast<double>(dim));
  require(std::isfinite(call.scale), "scale", "is not finite");
  call.softcap = given.softcap;
  require(std::isfinite(call.softcap) && call.softcap >= 0, "softcap", "is negative or not finite");
  call.precision = read_precision(given, call);
  call.dropout = extras.dropout, call.seed = extras.seed, call.weights_only = extras.weights_only;
  call.score_program = extras.score_program;
  require(!call.score_program || !(call.softcap || call.bias || call.dropout || call.weights_only),
          "a score function", "comes with softcap, bias, dropout or weights; expected it alone");
  require(0 <= call.dropout && call.dropout < 1, "dropout", "is out of range");
  require(!call.weights_only || call.value_dim() == 0, "v", "must be empty for the weights");
}

const Expect& shaped_like_out(const Expect& array, const Call& call) {
  const Index width = call.weights_only ? call.source.keys : call.value_dim();
  return array.shaped({call.q.shape[0], call.q.shape[1], call.q.shape[2], width});
}

// Catches the likely case of an overlap.
const Expect& apart_from_inputs(const Expect& result, const Call& call) {
  const Tensor& own = result;
  const auto meets = [&](const Tensor& input) {
    return input.data == own.data && !input.is_empty();
  };
  return result.as_result().that(
      own.is_empty() || !(meets(call.q) || meets(call.source.k) || meets(call.source.v)),
      "lies on q, k or v; expected memory of its own");
}

}  // namespace

void check_forward(const ca_call* pointer, CheckedCall& call) {
  const ca_call& given = read_struct(pointer, "the call");
  read_inputs(given, call);
  const auto [batch, heads, queries, dim] = call.q.shape;
  const Type sums = call.sum_type();
  call.out =
      apart_from_inputs(shaped_like_out(Expect(given.out, "out"), call).of(call.q.type), call);
  call.lse =
      Expect(given.lse, "lse", kOptional).of(sums).shaped({batch, heads, queries}).as_result();
  call.stats = Expect(given.stats, "stats", kOptional)
                   .of(sums)
                   .shaped({batch, heads, queries, 2})
                   .as_result();
}

Gradients check_backward(const ca_call* call_pointer, const ca_gradients* pointer,
                         CheckedCall& call) {
  const ca_call& given = read_struct(call_pointer, "the call");
  const ca_gradients& wanted = read_struct(pointer, "the gradients");
  read_inputs(given, call);
  const Source& source = call.source;
  require(!source.pages && !source.query_starts && given.key_counts.type == CA_ABSENT &&
              !source.k.in_blocks() && source.keys == source.k.shape[2],
          "ca_backward",
          "takes no pages, key_counts or query_starts; start and stop can say the same");
  require(call.value_dim() || call.weights_only, "v", "has dim 0; ca_backward expects at least 1");
  Expect(given.k, "k").of_floats(), Expect(given.v, "v").of_floats();
  const auto [batch, heads, queries, dim] = call.q.shape;
  const Type sums = call.sum_type();
  const auto summed = [&](const ca_array& array, const char* name, const Tensor& input,
                          bool optional = false) -> Tensor {
    return apart_from_inputs(Expect(array, name, optional), call)
        .that(bool(input), "is asked for, but the call has no such input")
        .of(sums)
        .shaped_like(input)
        .aligned();
  };
  call.out = shaped_like_out(Expect(given.out, "out"), call).of_floats();
  call.stats = Expect(given.stats, "stats").of(sums).shaped({batch, heads, queries, 2});
  return {
      shaped_like_out(Expect(wanted.out, "the gradient of out"), call).of_floats(),
      Expect(wanted.lse, "the gradient of lse", kOptional).of(sums).shaped({batch, heads, queries}),
      apart_from_inputs(Expect(wanted.q, "the gradient of q"), call)
          .of(call.q.type)
          .shaped_like(call.q),
      summed(wanted.k, "the gradient of k", source.k),
      summed(wanted.v, "the gradient of v", source.v),
      summed(wanted.sinks, "the gradient of sinks", call.sinks, kOptional),
      summed(wanted.bias, "the gradient of bias", call.bias, kOptional)};
}

Tensor check_mask(const ca_array* mask) {
  require(mask, "mask", "is NULL");
  return as_mask(Expect(*mask, "mask")).that(mask->type != CA_LOWERED_MASK, "is lowered already");
}

Tokens check_transfer(const ca_call* given, const ca_array& k, const ca_array& v,
                      const ca_array& first_keys, Index first_key, bool stores, CheckedCall& call) {
  read_source(*given, call);
  const Source& source = call.source;
  require(source.k.in_blocks(), "k", "is not in blocks");
  const auto read = [&](const ca_array& theirs, const Stored& ours) -> Tensor {
    const Expect expect(theirs, "the array of tokens");
    expect.of_floats().shaped({call.q.shape[0], call.kv_heads(), call.q.shape[2], ours.dim()});
    if (is_float(ours.type)) return expect.of(ours.type);
    return stores ? expect : expect.of(Type::float32).as_result();
  };
  const Tokens tokens{
      read(k, source.k),
      read(v, source.v),
      {Expect(first_keys, "first_keys", kOptional).of_integers().shaped({call.sequences()}),
       first_key}};
  for (Index sequence = 0; sequence < call.sequences(); ++sequence) {
    const Index count = call.queries(sequence);
    const Index first =
        within(tokens.first_keys(sequence, 0), 0, source.keys - count, "a first key");
    if (source.pages) check_pages_hold(source, sequence, first + count);
  }
  return tokens;
}

}  // namespace attention
