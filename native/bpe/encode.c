/* Text to ids and back: scan a batch of pieces, look each up, and pass on those that are new. */
#include <stdlib.h>

#include "pieces.h"

/* No pattern looks further past a piece than a contraction and one character, except along a run
 * that then makes up the next piece. */
enum { LOOKAHEAD = 16 };

/* Ids gather on a stage, where a hit may write past its last token. A miss leaves a gap there and
 * waits, so that many can be resolved together. */
enum {
    STAGED = 6144,
    MAX_STAGED_PIECE = 256,
    STAGE_ROOM = STAGED + MAX_STAGED_PIECE + (BATCH_ROOM + 2) * HIT_IDS,
    AHEAD = 32 /* How many pieces before its turn a line is asked for. */
};

typedef struct {
    const bpe *tokenizer;
    const uint8_t *text, *end;
    uint8_t *ids;
    size_t width, capacity;
    bpe_result result;

    uint32_t *out, stage[STAGE_ROOM];
    struct {
        uint32_t *start;
        const bpe_job *piece;
    } gaps[2 * MAX_PENDING];
    size_t gap_count;
    query pending[MAX_PENDING];
    size_t pending_count;
    uint8_t recent[256]; /* By hash, an index into `pending` that may be stale. */
} encoder;

static void fail(encoder *e, bpe_status status, const uint8_t *at) {
    if (!e->result.status) e->result = (bpe_result){status, 0, (size_t)(at - e->text)};
}

static void emit(encoder *e, const uint32_t *ids, size_t count) {
    size_t done = e->result.count, width = e->width;
    e->result.count += count;
    if (done >= e->capacity) return;
    count = MIN(count, e->capacity - done);
    uint8_t *out = e->ids + done * width;
    if (width == 4) memcpy(out, ids, count * 4);
    else if (width == 2)
        for (size_t i = 0; i < count; i++) memcpy(out + 2 * i, &(uint16_t){(uint16_t)ids[i]}, 2);
    else
        for (size_t i = 0; i < count; i++) memcpy(out + 8 * i, &(uint64_t){ids[i]}, 8);
}

static bool resolve_pending(encoder *e) {
    const uint8_t *trouble = NULL;
    bpe_status status = resolve(e->tokenizer, e->pending, e->pending_count, e->end, &trouble);
    if (status) fail(e, status, trouble ? trouble : e->pending->job.bytes);
    e->pending_count = 0;
    return !status;
}

INLINE size_t gap_size(size_t size) { return size + HIT_IDS; }

/* Fills the gaps, and empties the stage. */
static void flush(encoder *e) {
    uint32_t *from = e->stage;
    if (e->gap_count && resolve_pending(e)) {
        for (size_t i = 0; i < e->gap_count; i++) {
            const bpe_job *piece = e->gaps[i].piece;
            uint32_t *gap = e->gaps[i].start;
            if (piece->ids != gap) memcpy(gap, piece->ids, piece->count * sizeof *gap);
            emit(e, from, (size_t)(gap - from) + piece->count);
            from = gap + gap_size(piece->size);
        }
    }
    emit(e, from, (size_t)(e->out - from));
    e->out = e->stage;
    e->gap_count = 0;
}

/* Keeps the next query as pending. A new word is often soon repeated, and is then resolved once. */
INLINE const bpe_job *keep_pending(encoder *e) {
    const query *q = e->pending + e->pending_count;
    uint8_t *recent = e->recent + (uintptr_t)q->home / sizeof(line) % sizeof e->recent;
    if (*recent < e->pending_count && e->pending[*recent].home == q->home) {
        const bpe_job *known = &e->pending[*recent].job;
        if (known->size == q->job.size && !memcmp(known->bytes, q->job.bytes, known->size))
            return known;
    }
    *recent = (uint8_t)e->pending_count++;
    return &q->job;
}

INLINE query *next_query(encoder *e, const uint8_t *bytes, size_t size, uint32_t *ids) {
    query *q = e->pending + e->pending_count;
    q->job = (bpe_job){bytes, ids, (uint32_t)size, 0};
    locate(e->tokenizer->cache, q, e->end, PIECE);
    return q;
}

static void encode_huge_piece(encoder *e, const uint8_t *bytes, size_t size) {
    uint32_t *ids = size > BPE_MAX_PIECE ? NULL : malloc(gap_size(size) * sizeof *ids);
    if (ids) {
        const query *q = next_query(e, bytes, size, ids);
        e->pending_count++;
        if (resolve_pending(e)) emit(e, ids, q->job.count);
    } else {
        fail(e, size > BPE_MAX_PIECE ? BPE_PIECE_TOO_LONG : BPE_NO_MEMORY, bytes);
    }
    free(ids);
}

/* Any piece, the slow way. */
static __attribute__((noinline)) void encode_piece(encoder *e, const uint8_t *bytes, size_t size) {
    bool full = e->pending_count == MAX_PENDING || e->gap_count == 2 * MAX_PENDING;
    if (full || size > MAX_STAGED_PIECE || e->out - e->stage > STAGED) flush(e);
    if (size > MAX_STAGED_PIECE) {
        encode_huge_piece(e, bytes, size);
        return;
    }
    query *q = next_query(e, bytes, size, e->out);
    if (recall(e->tokenizer->cache, q)) {
        e->out += q->job.count;
    } else {
        e->gaps[e->gap_count].start = e->out;
        e->gaps[e->gap_count++].piece = keep_pending(e);
        e->out += gap_size(size);
    }
}

/* Piece i runs from bounds[i] to bounds[i + 1], and 16 bytes are readable from its start. Nearly
 * all the time of a warm encoding goes here. */
static __attribute__((noinline)) void encode_batch(encoder *e, const uint8_t *text,
                                                   const uint32_t *bounds, size_t count) {
    line *lines = e->tokenizer->cache->lines, *homes[BATCH_ROOM + AHEAD];
    int hash_shift = e->tokenizer->cache->hash_shift;
    cache_key keys[BATCH_ROOM];
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++) {
        keys[i] = short_key(text + bounds[i], bounds[i + 1] - bounds[i]);
        homes[i] = home_line(lines, hash_shift, keys[i]);
    }
    for (size_t i = 0; i < AHEAD; i++) {
        homes[count + i] = lines;
        __builtin_prefetch(homes[i]);
    }
    uint32_t *out = e->out, found;
    for (size_t i = 0; i < count; i++) {
        __builtin_prefetch(homes[i + AHEAD]);
        if (read_entry(way_for(homes[i], keys[i]), keys[i], out, &found) && LIKELY(found)) {
            out += found;
        } else {
            e->out = out;
            encode_piece(e, text + bounds[i], bounds[i + 1] - bounds[i]);
            out = e->out;
        }
    }
    e->out = out;
}

/* Returns how far it got. */
static size_t encode_plain(encoder *e, size_t from, size_t stop, bool open) {
    uint32_t bounds[1 + BATCH_ROOM];
    bounds[0] = 0;
    while (!e->result.status && from < stop) {
        const uint8_t *text = e->text + from;
        size_t count = e->tokenizer->scan(&e->tokenizer->rules, text, stop - from, bounds + 1);
        if (open) { /* A piece is certain once the one after it is. */
            while (count && from + bounds[count] + LOOKAHEAD > stop) count--;
            if (count-- < 2) break;
        }
        from += bounds[count];
        size_t quick = count;
        while (quick && e->end - (text + bounds[quick - 1]) < 16) quick--;
        encode_batch(e, text, bounds, quick);
        for (size_t i = quick; i < count; i++)
            encode_piece(e, text + bounds[i], bounds[i + 1] - bounds[i]);
        if (e->out - e->stage > STAGED) flush(e);
    }
    flush(e);
    return from;
}

bpe_result bpe_encode(const bpe *tokenizer, const uint8_t *text, size_t size, bpe_part *parts,
                      size_t part_count, bool open, void *ids, size_t width, size_t capacity) {
    encoder e; /* Not cleared, since it is large. */
    e.tokenizer = tokenizer;
    e.text = text;
    e.end = text + size;
    e.ids = ids;
    e.width = width;
    e.capacity = capacity;
    e.result = (bpe_result){BPE_OK, 0, 0};
    e.out = e.stage;
    e.gap_count = e.pending_count = 0;
    memset(e.recent, 0, sizeof e.recent);

    size_t at = part_count ? 0 : encode_plain(&e, 0, size, open);
    for (size_t i = 0; i < part_count && !e.result.status; i++) {
        size_t stop = at + MIN((size_t)parts[i].size, size - at);
        if (parts[i].token >= 0) emit(&e, &(uint32_t){(uint32_t)parts[i].token}, 1);
        at = parts[i].token >= 0 ? stop : encode_plain(&e, at, stop, open && i + 1 == part_count);
        parts[i].count = (int64_t)e.result.count;
    }
    if (!e.result.status) e.result.at = at;
    return e.result;
}

size_t bpe_split(const bpe *tokenizer, const uint8_t *text, size_t size, size_t *ends) {
    size_t total = 0;
    uint32_t batch[BATCH_ROOM];
    for (size_t from = 0; from < size; from = ends[total - 1]) {
        size_t count = tokenizer->scan(&tokenizer->rules, text + from, size - from, batch);
        for (size_t i = 0; i < count; i++) ends[total++] = from + batch[i];
    }
    return total;
}

bpe_result bpe_decode(const bpe *tokenizer, const int64_t *ids, size_t count, uint8_t *bytes,
                      size_t capacity) {
    const bpe_strings tokens = tokenizer->tokens;
    size_t total = 0, stored = tokens.offsets[tokens.count];
    for (size_t at = 0; at < count; at++) {
        uint64_t id = (uint64_t)ids[at];
        size_t size = id < tokens.count ? string_size(&tokens, id) : 0;
        if (!size) return (bpe_result){BPE_UNKNOWN_TOKEN, total, at};
        if (size <= 16 && total + 16 <= capacity && tokens.offsets[id] + 16 <= stored)
            memcpy(bytes + total, string_bytes(&tokens, id), 16); /* A fixed size needs no call. */
        else if (total + size <= capacity) memcpy(bytes + total, string_bytes(&tokens, id), size);
        total += size;
    }
    return (bpe_result){BPE_OK, total, count};
}
