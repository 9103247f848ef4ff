/* Noria's public interface. The Python binding is generated from this file, so it holds only
 * declarations that cffi can parse. The library has no global state. */
#ifndef NORIA_H
#define NORIA_H

#include <stdbool.h>
#include <stdint.h>

/* A call that can fail returns NULL or a status other than NORIA_OK, and names the cause here. */
typedef struct {
    char message[512];
} noria_error;

typedef enum { NORIA_OK, NORIA_FAILED, NORIA_CANCELLED } noria_status;

enum {
    NORIA_NONE = -1,           /* an absent weight, buffer or file */
    NORIA_PAGE_POSITIONS = 64, /* positions in one page of state */
    NORIA_NARROW_ROWS = 16,    /* steps up to this wide agree row for row on every back end */
    NORIA_MAX_PARTS = 3,       /* matrices in one matmul */
    NORIA_MAX_USED_EXPERTS = 32,
    NORIA_MAX_HEAD_SIZE = 512,
    NORIA_MAX_EXPERT_GROUPS = 32,
    NORIA_LOOSE_ROWS = 32, /* the positions that a slot of fixed state can take back */
    NORIA_MAX_DELTA_SIZE = 256,
    NORIA_MAX_LATENT_SIZE = 576,
    NORIA_MAX_RATIO = 128, /* of positions to entries */
    NORIA_MAX_GROUPS = 1024,
    NORIA_MAX_STREAMS = 4,
    NORIA_MAX_RANKS = 64
};

/* ---- GGUF headers ---- */

typedef struct noria_gguf noria_gguf;

typedef struct {
    const char *data;
    uint64_t size;
} noria_bytes;

typedef struct {
    noria_bytes key;
    uint32_t type; /* GGUF's value type; of the elements, for an array */
    bool is_array;
    uint64_t count;
    noria_bytes value; /* as in the file; each string follows its 64-bit length */
} noria_gguf_entry;

typedef struct {
    noria_bytes name;
    uint32_t type, rank;
    uint64_t shape[4]; /* fastest dimension first; 1 past the rank */
    uint64_t offset;   /* from the start of the file */
    uint64_t size;     /* 0 where the type is unknown */
} noria_gguf_tensor;

/* Parses one file's header and checks that every tensor lies inside the file.
 * What the accessors return lives until the close. */
noria_gguf *noria_gguf_open(const char *path, noria_error *error);
void noria_gguf_close(noria_gguf *file);
const noria_gguf_entry *noria_gguf_entries(const noria_gguf *file, uint64_t *count);
const noria_gguf_tensor *noria_gguf_tensors(const noria_gguf *file, uint64_t *count);
/* Copies an entry's strings to `out` (value.size bytes suffice), each followed by `separator`.
 * Returns the bytes written. */
uint64_t noria_gguf_join_strings(const noria_gguf_entry *entry, char separator, char *out);

/* NULL for a type id that GGUF does not define. */
const char *noria_type_name(uint32_t type);
bool noria_type_supported(uint32_t type);
/* The values in one block of a supported type. */
int32_t noria_type_block_values(uint32_t type);
/* Rounds `count` values, which make whole blocks and are within the type's range, to BF16, Q8_0, Q4_0 or NVFP4. */
noria_status noria_encode(uint32_t type, const float *values, uint64_t count, uint8_t *out, noria_error *error);

/* ---- The program: one forward step, as coarse operations over buffers, weights and state ---- */

/* `experts` matrices of `rows` by `columns`, back to back. A vector has one row and is F32. */
typedef struct {
    const char *name;
    int32_t file; /* an index into the program's files, or NORIA_NONE for `values` */
    uint64_t offset;
    const void *values; /* copied at load */
    uint32_t type;
    int32_t columns, rows, experts;
    uint64_t row_stride;    /* in the file, where the weight is some columns of a wider matrix; otherwise 0 */
    uint64_t expert_stride; /* in the file, where each matrix is some rows of a taller one; otherwise 0 */
} noria_weight;

/* `width` 32-bit values for each row of the step, or for each row that wants logits. */
typedef struct {
    int32_t width;
    bool outputs_only;
} noria_buffer;

typedef enum {
    NORIA_STATE_PAGED_KV,
    NORIA_STATE_PAGED_ENTRIES /* one F16 vector of `head_size` for every `ratio` positions */
} noria_state_kind;

typedef struct {
    noria_state_kind kind;
    uint32_t type; /* of the stored keys: F16, or Q8_0 for bytes with an F16 scale for each 32 */
    int32_t heads, head_size;
    uint32_t value_type;
    int32_t ratio;
} noria_state;

/* State whose size does not grow with the context, in F32. A slot holds one of each that the program has.
 * `values` sum up the sequence's settled positions. A ring follows them, with `row_values` for each later, loose,
 * position and for the last `tail` settled ones. Operations replay the loose rows, so a slot can resume at any. */
typedef struct {
    int32_t values, row_values, tail;
} noria_fixed_state;

/* RMS normalisation; skipped where `weight` is NORIA_NONE. */
typedef struct {
    int32_t weight;
    float epsilon;
} noria_norm;

/* How a gate g and its partner u combine. A positive `limit` first caps g, and holds u within it on both sides. */
typedef enum {
    NORIA_NO_GATE,
    NORIA_SILU,        /* silu(g) * u */
    NORIA_GELU,        /* gelu(g) * u, in the tanh form */
    NORIA_SHIFTED_SILU /* g * sigmoid(1.702 g) * (u + 1) */
} noria_gate;
typedef enum { NORIA_ROPE_PAIRS /* 2i with 2i+1 */, NORIA_ROPE_HALVES /* i with i+n */ } noria_rope_style;

/* output = scale * table[token - first_token], or zeros for a token that the table does not hold. */
typedef struct {
    int32_t table;
    float scale;
    int32_t first_token;
} noria_embed;

/* With x = norm(input) and y[i] = factors[i] * weights[i] x + biases[i], the result is the y[i] side
 * by side, or gate(y[0], y[1]). output = scale * result, added to what is there if `accumulate`.
 * A factor is a vector of one value. */
typedef struct {
    noria_norm norm;
    int32_t n_parts, weights[NORIA_MAX_PARTS], biases[NORIA_MAX_PARTS], factors[NORIA_MAX_PARTS];
    noria_gate gate;
    float limit, scale;
    int32_t
        routing; /* or NORIA_NONE: a routing to one expert, whose share also scales its row; excludes gate and biases */
    bool accumulate;
} noria_matmul;

/* What follows the queries in the input of an attention operation. */
typedef enum {
    NORIA_KEYS_AND_VALUES,
    NORIA_KEYS,   /* each value is its key as it came */
    NORIA_NOTHING /* an earlier operation, in the same place, fills the state; the rows may be outputs */
} noria_supply;

/* The input holds queries, keys and values side by side, and is left undefined. Each head is normalised; then the
 * first 2n values of a query or a key are rotated by position * frequencies[0..n) and multiplied by `rope_magnitude`.
 * Keys and values join the state; output = causal attention. */
typedef struct {
    int32_t state, heads;
    noria_supply supply;
    noria_norm query_norm, key_norm, value_norm;
    int32_t rope_frequencies;
    noria_rope_style rope_style;
    float rope_magnitude, scale;
    int32_t window;  /* a row sees this many positions, its own included; 0 for all */
    int32_t sinks;   /* a score for each head, which takes part in the softmax and has no value */
    float score_cap; /* unless 0, each other score becomes cap * tanh(score / cap) */
    bool exclusive;  /* a head's output loses its component along the row's own value */
    bool gated;      /* each query is followed by as many values, whose sigmoids multiply the head's output */
} noria_attention;

typedef enum { NORIA_SOFTMAX, NORIA_SIGMOID, NORIA_SQRT_SOFTPLUS } noria_scoring;

/* With scores = scoring(router norm(input) + bias), picks the `used` largest of scores + selection_bias; ties go to
 * the lower index. The output holds their int32 indexes in ascending order, then their scores as shares, which sum
 * to 1 if `normalize`. */
typedef struct {
    noria_norm norm;
    int32_t router, bias, selection_bias, used;
    noria_scoring scoring;
    bool normalize;
    /* The experts lie in equal groups. Only the best `used_groups` are picked from, each judged by the sum of its
     * `judged_by` (1 or 2) largest. */
    int32_t groups, used_groups, judged_by;
    /* Or the token decides: a vector whose bits are `used` int32 indexes for each token, taken modulo the experts. */
    int32_t table;
} noria_route;

/* With x = norm(input), for each routed expert in ascending order:
 * output += scale * share * down activation(gate x, up x). Input and output may be one buffer.
 * The stacks hold the experts from `first_expert` on; routed experts that they do not hold are skipped. */
typedef struct {
    noria_norm norm;
    int32_t routing;   /* the buffer that a route wrote */
    int32_t lookahead; /* a guess at the next experts operation's routing, or NORIA_NONE */
    int32_t gate, up, down;
    /* As in a matmul, for the three in turn. Each vector covers all of the router's experts. */
    int32_t biases[NORIA_MAX_PARTS], factors[NORIA_MAX_PARTS];
    noria_gate activation;
    float limit, scale;
    int32_t first_expert;
    bool replace; /* the sum starts from zero instead of from the output */
} noria_experts;

typedef enum {
    NORIA_STRAIGHT,
    NORIA_CURVE_SILU,
    NORIA_CURVE_GELU,
    NORIA_CURVE_EXACT_GELU,
    NORIA_CURVE_TANH
} noria_curve;

/* output = keep * output + scale * curve(slope * (norm(input) + bias)) * factors, value by value. The norm takes each
 * run of as many values as its weight has, and is a layer norm if `centred`. The output is not read if `keep` is 0, and
 * may be the input. */
typedef struct {
    noria_norm norm;
    bool centred;
    int32_t bias;
    noria_curve curve;
    float slope, scale, keep;
    int32_t factors, first_factor; /* a buffer or NORIA_NONE, and a column of it */
} noria_blend;

/* Where a row has something of value head m of key head h: from column first + h * key_stride + m * member_stride. */
typedef struct {
    int32_t first, key_stride, member_stride;
} noria_head_columns;

/* The gated delta rule. A row is the input and `more_inputs` side by side; the ring keeps its first columns.
 * Each key head serves `members` value heads, whose index j is h * members + m, or m * key_heads + h if `tiled`.
 *
 * q, k and v are silu of a causal convolution over their columns, with taps laid out by head, then by age from the
 * oldest, then by channel. q and k are scaled to length 1, and q then by key_size^-1/2. For each value head's matrix,
 *   S = exp(rates * softplus(decays + decay_biases)) S
 *   S += k (sigmoid(writes) v - S^T (sigmoid(erases) k))^T
 *   output[j] = norm(S^T q) * sigmoid(gates), and also times the gates if `silu_gate`.
 * If `per_channel`, decays, erases, rates and biases have a value for each key channel, and writes one for each
 * value channel. Otherwise all have one for each value head. */
typedef struct {
    int32_t more_inputs[NORIA_MAX_PARTS];
    int32_t key_heads, members, key_size, value_size;
    bool tiled, per_channel, silu_gate;
    noria_head_columns queries, keys, values, decays, erases, writes, gates;
    int32_t query_taps, key_taps, value_taps, rates, decay_biases;
    noria_norm norm;
} noria_delta_rule;

/* The input holds k, v and r side by side. sum = decays * sum + k * v; output = sigmoid(r) * sum. */
typedef struct {
    int32_t decays;
} noria_decaying_sum;

/* The input is cut into equal groups, one for each matrix of the stack. A group's output is scale * its matrix times
 * the group's first values, followed by the rest of the group as it came. */
typedef struct {
    int32_t stack;
    float scale;
} noria_grouped;

/* In the next three, a norm covers as many of a vector's first values as it has weights, and the last 2n values are
 * rotated in neighbouring pairs. Position t sees the entries below (t + 1) / ratio. */

/* output = the entry that a row completes, normalised, and rotated for its first position; or else zeros. It joins
 * the state, if there is one. Without a fixed state the entry is the input. With one, the input holds values and then
 * gates, and the entry is, channel by channel, the sum over its positions t of
 * softmax(gate + gate_biases[t % ratio]) * value. Where those are twice as wide as the entry, it pools the second
 * halves of its own positions with the first halves of the entry's before. The ring's tail is one short of a pool. */
typedef struct {
    int32_t state, gate_biases;
    noria_norm norm;
    int32_t rope_frequencies;
    float rope_magnitude;
} noria_store;

/* An entry's merit is the sum over the input's heads of head_weights[h] * max(0, rotated query[h] . entry).
 * output = the int32 indexes of the best, ascending; ties go to the lower. With too few to see, it counts from 0. */
typedef struct {
    int32_t state, head_weights /* a buffer */, rope_frequencies;
} noria_index;

/* Every head of the input attends to the same keys: the entries that it sees, or those `chosen` among them, and the
 * rows of `recent` within a window, which is one longer than the fixed state's tail. A value is the start of its key.
 * If it is the whole key, the output is rotated back by the row's position. Only a ratio of 1 allows evictions. */
typedef struct {
    int32_t heads, state, chosen, recent /* the last two are buffers */, sinks;
    noria_norm query_norm;
    int32_t rope_frequencies;
    float rope_magnitude, scale;
} noria_latent;

/* Between one vector and n streams of its width. With m = scales[0, 1 or 2] * mixes + bases for the first n, the
 * next n and the n * n after them, to `collapse` is output = the sum of (sigmoid(m[i]) + epsilon) * stream i.
 * Otherwise the output holds the streams, and stream j = 2 sigmoid(m[n + j]) * input + the sum of c[i][j] * stream i.
 * c is the softmax of each row of the last m, plus epsilon. It is divided by its columns' sums plus epsilon, and in
 * each further round by its rows' and then its columns'. Without mixes, every stream becomes the input. */
typedef struct {
    int32_t count;
    bool collapse;
    int32_t mixes /* a buffer */, bases, scales;
    float epsilon;
    int32_t rounds;
} noria_streams;

typedef enum {
    NORIA_OP_EMBED,
    NORIA_OP_MATMUL,
    NORIA_OP_ATTENTION,
    NORIA_OP_ROUTE,
    NORIA_OP_EXPERTS,
    NORIA_OP_BLEND,
    NORIA_OP_DELTA_RULE,
    NORIA_OP_DECAYING_SUM,
    NORIA_OP_GROUPED,
    NORIA_OP_STORE,
    NORIA_OP_INDEX,
    NORIA_OP_LATENT,
    NORIA_OP_STREAMS,
    NORIA_OP_SELECT /* output = the input's rows that want logits */
} noria_op_kind;

typedef enum { NORIA_ON_CPU, NORIA_ON_GPU } noria_place;

typedef struct {
    noria_op_kind kind;
    noria_place place;
    int32_t input, output; /* buffers */
    bool summed;           /* the output is then replaced by its sum over the ranks, in rank order */
    int32_t fixed_state;   /* its own, or NORIA_NONE */
    int32_t pass_index;    /* above 0 where it goes over layers again, which a batch may skip */
    union {
        noria_embed embed;
        noria_matmul matmul;
        noria_attention attention;
        noria_route route;
        noria_experts experts;
        noria_blend blend;
        noria_delta_rule delta_rule;
        noria_decaying_sum decaying_sum;
        noria_grouped grouped;
        noria_store store;
        noria_index index;
        noria_latent latent;
        noria_streams streams;
    };
} noria_op;

/* The last operation's output is the logits; with several ranks, theirs are put side by side. */
typedef struct {
    int32_t n_files, n_weights, n_buffers, n_states, n_fixed_states, n_ops;
    const char **files;
    const noria_weight *weights;
    const noria_buffer *buffers;
    const noria_state *states;
    const noria_fixed_state *fixed_states;
    const noria_op *ops;
} noria_program;

/* ---- Running a program ---- */

typedef struct noria_model noria_model;

typedef enum { NORIA_LOAD_MAPPED, NORIA_LOAD_READ, NORIA_LOAD_DIRECT } noria_load_mode;
typedef enum { NORIA_REPACK_AUTO, NORIA_REPACK_ON, NORIA_REPACK_OFF } noria_repack;

/* Shared with the caller, who may use it from another thread while a call runs. */
typedef struct {
    int32_t cancel;       /* non-zero ends a load or a step with NORIA_CANCELLED */
    uint64_t done, total; /* progress: bytes during a load, units of work during a step */
} noria_control;

/* Atomic access, for that other thread. */
void noria_control_cancel(noria_control *control, bool cancel);
noria_control noria_control_read(const noria_control *control);

/* The processes that each hold a share of a model. It lasts as long as the process. */
typedef struct noria_ranks noria_ranks;

/* Starts MPI, which finds the other ranks through the environment. Once `control` is cancelled, every
 * wait for them ends. */
noria_ranks *noria_ranks_open(const char *mpi_library, const noria_control *control, noria_error *error);
/* Whether the awaited ranks may need this one's core, so that it should not spin. True at first. */
void noria_ranks_set_crowded(noria_ranks *ranks, bool crowded);
/* Every rank gives `size` bytes and gets all ranks' bytes, in rank order. */
noria_status noria_ranks_gather(noria_ranks *ranks, const void *own, int32_t size, void *all, noria_error *error);
/* Whether an exchange has failed or was cancelled; none can follow it. */
bool noria_ranks_broken(const noria_ranks *ranks);
/* Ends MPI in good order, on every rank, once the models are closed. */
void noria_ranks_finish(noria_ranks *ranks);

typedef struct {
    noria_control *control; /* outlives the model */
    int32_t threads;
    const char *cpu_tier;                                    /* NULL for the best one */
    int32_t max_rows, max_outputs, max_sequences, max_pages; /* of one step; pages of the whole pool */
    int32_t max_slots;                                       /* of fixed state */
    noria_load_mode load_mode;
    noria_repack repack;
    bool lock_memory, profile;
    bool rolling;           /* rows may have evicted positions */
    const char *gpu_plugin; /* a path; needed where an operation is NORIA_ON_GPU */
    int32_t gpu_index;
    uint64_t expert_cache_bytes;     /* of host memory; 0 keeps the experts resident */
    uint64_t gpu_expert_cache_bytes; /* of device memory; 0 keeps a GPU's experts resident */
    noria_ranks *ranks;              /* NULL for a whole model; the limits must be the same on every rank */
    const char *nccl_library;        /* given on all ranks or none, and only where every summed operation is on a GPU */
} noria_settings;

typedef struct {
    int32_t sequence; /* an index into the batch's page tables */
    int32_t position, token;
    int32_t wants_logits;
    /* Multiples of a page, and alike for all rows of a sequence. `evicted` positions have been cut out of its table
     * after the first `kept`, and `position` does not count them. The row is rotated as if they were still there,
     * except where it attends to the kept ones. */
    int32_t kept, evicted;
} noria_row;

/* Some rows of one sequence, which take its fixed state from one slot to another, or to the same one. Each slot has
 * a number of settled positions, and at most NORIA_LOOSE_ROWS after them. At position 0 the source is not read.
 * A leg that is followed by another of its sequence has more than NORIA_NARROW_ROWS rows. */
typedef struct {
    int32_t n_rows, source, target, settled_before, settled_after;
} noria_leg;

/* A sequence's rows are adjacent and at consecutive positions, and its earlier positions are in
 * its pages already. Position p of sequence s lives in page
 * page_tables[s * table_stride + p / NORIA_PAGE_POSITIONS]. */
typedef struct {
    int32_t n_rows, n_sequences, table_stride;
    const noria_row *rows;
    const int32_t *page_tables;
    int32_t n_legs;
    const noria_leg *legs; /* cover the rows in order, where the program has fixed states */
    int32_t passes;        /* unless 0, operations of this pass index and above are skipped */
} noria_batch;

typedef struct {
    uint64_t weight_bytes; /* read by the steps so far, from memory of any kind */
    /* A hit was in the computing device's cache with no help from a prefetch. */
    uint64_t expert_hits, expert_misses, bytes_read, bytes_uploaded, prefetched, prefetches_used;
    /* Counts are summed over the ranks; these are rank 0's. An exchange includes the wait for the slowest. */
    double stalled_seconds, exchange_seconds;
} noria_stats;

typedef struct {
    char name[128];
    uint64_t free_bytes, total_bytes;
} noria_gpu;

/* The tiers that this processor can run, best first; NULL past the last. */
const char *noria_cpu_tier(int32_t index);
noria_status noria_gpu_describe(const char *plugin, int32_t index, noria_gpu *out, noria_error *error);

/* The host memory that the expert cache spends on one of an expert's matrices. */
uint64_t noria_slot_bytes(uint64_t matrix_bytes);

/* Validates and copies the program, and makes its weights ready. */
noria_model *noria_model_open(const noria_program *program, const noria_settings *settings, noria_error *error);
void noria_model_close(noria_model *model);
/* Runs one step. `*logits` holds a row for each batch row that wants one, until the next step.
 * After a failure or a cancel, only the positions in this batch are undefined, and its legs' targets. A leg that
 * stays in its slot and settles nothing leaves the slot as good as it was. */
noria_status noria_model_step(noria_model *model, const noria_batch *batch, const float **logits, noria_error *error);
/* The same, but gives each row's token of largest logit: the lowest on a tie, NORIA_NONE if there is
 * a NaN. From a GPU only the tokens are copied. */
noria_status noria_model_step_greedy(noria_model *model, const noria_batch *batch, const int32_t **tokens,
                                     noria_error *error);

/* Does now what NORIA_REPACK_AUTO would do between later steps. The cancel flag ends it early, at no loss. */
void noria_model_use_idle_time(noria_model *model);

/* A page holds NORIA_PAGE_POSITIONS positions of every state, in its back end's own order.
 * Its memory is committed when a step or a write first names it. */
uint64_t noria_model_page_bytes(const noria_model *model);
noria_status noria_model_read_page(noria_model *model, int32_t page, void *out, noria_error *error);
noria_status noria_model_write_page(noria_model *model, int32_t page, const void *data, noria_error *error);

/* The same for a slot of fixed state. A read gives zeros for whatever a sequence of `length` positions, of which
 * `settled` are settled, does not need: a slot may hold traces of positions that were taken back. */
uint64_t noria_model_slot_bytes(const noria_model *model);
noria_status noria_model_read_slot(noria_model *model, int32_t slot, int32_t settled, int32_t length, void *out,
                                   noria_error *error);
noria_status noria_model_write_slot(noria_model *model, int32_t slot, const void *data, noria_error *error);

/* Rank 0 uses its model as if it were whole. The others call this, and take part until rank 0 closes it. */
noria_status noria_model_follow(noria_model *model, noria_error *error);

noria_stats noria_model_stats(const noria_model *model);
/* Seconds spent in each operation so far, if the settings asked for a profile. */
const double *noria_model_profile(const noria_model *model);
/* Takes the oldest notice not yet taken (a refused lock, say); NULL if there is none. */
const char *noria_model_notice(noria_model *model);

/* ---- Sampling: pure functions of their arguments ---- */

typedef struct {
    int32_t token;
    float value;
} noria_score;

typedef struct {
    float temperature, top_p, min_p;
    int32_t top_k;
    float repeat_penalty, frequency_penalty, presence_penalty;
    int32_t repeat_last_n, no_repeat_ngram;
    uint64_t seed;
    int32_t n_biases;
    const noria_score *biases;
} noria_sampling;

/* Picks the token that follows `history`. The draw depends on the seed and n_history alone.
 * `scratch` has room for 2 * n_logits scores. Fails on a NaN or where every token is ruled out. */
noria_status noria_sample(const float *logits, int32_t n_logits, const noria_sampling *sampling, const int32_t *history,
                          int32_t n_history, noria_score *scratch, int32_t *token, noria_error *error);
/* Returns log(sum(exp(logits))), and the distribution's entropy in nats unless `entropy` is NULL. */
double noria_log_partition(const float *logits, int32_t n_logits, double *entropy);
typedef struct {
    double divergence; /* Kullback-Leibler, in nats: the first distribution's mean of log(first / second) */
    double cosine;     /* of the logits themselves */
} noria_comparison;
noria_comparison noria_compare_logits(const float *first, const float *second, int32_t n_logits);
/* The k largest logits, largest first; ties go to the lower token. */
void noria_top_logits(const float *logits, int32_t n_logits, int32_t k, noria_score *out);

#endif
