/* The tokens of pieces that the cache does not have.
 *
 * A new piece is cut into fragments wherever no merge can cross. Fragments recur far more often
 * than long pieces do, so they are cached too, and only new ones are merged. The time here goes in
 * waiting for memory, so each step asks for what the next needs, for many pieces at once. */
#include "pieces.h"

typedef struct {
    const bpe *tokenizer;
    const uint8_t *end;
    size_t count;
    query queries[MAX_FRAGMENTS];
    bpe_job *owners[MAX_FRAGMENTS]; /* The piece that each is part of. */
} fragments;

/* A fragment that is its whole piece was looked for as such, and is remembered as such. */
INLINE bool is_cached_apart(const bpe_job *fragment, const bpe_job *owner) {
    return fragment->size > 1 && fragment->size < owner->size;
}

/* Gives each fragment the next free ids of its piece, and lists those that need merging. */
static size_t recall_fragments(fragments *f, bpe_job **unknown) {
    size_t count = 0;
    uint32_t *out = NULL;
    for (size_t i = 0; i < f->count; i++) {
        bpe_job *fragment = &f->queries[i].job, *owner = f->owners[i];
        if (!i || owner != f->owners[i - 1]) out = owner->ids + owner->count;
        fragment->ids = out;
        if (fragment->size == 1)
            out[fragment->count++] = f->tokenizer->byte_tokens[*fragment->bytes];
        else if (is_cached_apart(fragment, owner)) recall(f->tokenizer->cache, f->queries + i);
        if (!fragment->count) unknown[count++] = fragment;
        out += fragment->count ? fragment->count : fragment->size;
    }
    return count;
}

/* Appends the fragments' tokens to those of their pieces. */
static bool finish_fragments(fragments *f) {
    bpe_job *unknown[MAX_FRAGMENTS];
    size_t count = recall_fragments(f, unknown);
    if (!f->tokenizer->merge(f->tokenizer, unknown, count)) return false;
    const query *fresh[MAX_FRAGMENTS];
    size_t fresh_count = 0;
    for (size_t i = 0, next = 0; next < count; i++) {
        if (unknown[next] != &f->queries[i].job) continue;
        if (is_cached_apart(unknown[next++], f->owners[i])) fresh[fresh_count++] = f->queries + i;
    }
    remember(f->tokenizer->cache, fresh, fresh_count);
    for (size_t i = 0; i < f->count; i++) {
        bpe_job *fragment = &f->queries[i].job, *owner = f->owners[i];
        uint32_t *out = owner->ids + owner->count;
        for (uint32_t at = 0; out != fragment->ids && at < fragment->count; at++)
            out[at] = fragment->ids[at];
        owner->count += fragment->count;
    }
    f->count = 0;
    return true;
}

static bool add_fragments(fragments *f, bpe_job *piece) {
    const uint8_t *bytes = piece->bytes;
    cache_kind kind = f->tokenizer->whole_pieces ? FRAGMENT : PIECE;
    for (uint32_t start = 0, stop = 1, size = piece->size; start < size; start = stop++) {
        /* Cuts inside a character are possible too, but not worth looking for. */
        while (stop < size &&
               ((bytes[stop] & 0xc0) == 0x80 || can_join(f->tokenizer, bytes, stop, size)))
            stop++;
        if (f->count == MAX_FRAGMENTS && !finish_fragments(f)) return false;
        query *fragment = f->queries + f->count;
        f->owners[f->count++] = piece;
        fragment->job = (bpe_job){bytes + start, NULL, stop - start, 0};
        if (is_cached_apart(&fragment->job, piece))
            locate(f->tokenizer->cache, fragment, f->end, kind);
    }
    return true;
}

static const uint8_t *unknown_byte(const bpe *tokenizer, const bpe_job *piece) {
    for (size_t at = 0; !tokenizer->has_every_byte && at < piece->size; at++)
        if (tokenizer->byte_tokens[piece->bytes[at]] == NO_TOKEN) return piece->bytes + at;
    return NULL;
}

bpe_status resolve(const bpe *tokenizer, query *pieces, size_t count, const uint8_t *end,
                   const uint8_t **trouble) {
    if (tokenizer->whole_pieces) {
        bpe_job *jobs[MAX_PENDING] = {NULL};
        for (size_t i = 0; i < count; i++) jobs[i] = &pieces[i].job;
        find_tokens(tokenizer, jobs, count);
    }
    fragments f; /* Not cleared, since it is large. */
    f.tokenizer = tokenizer;
    f.end = end;
    f.count = 0;
    for (size_t i = 0; i < count; i++) {
        if (pieces[i].job.count) continue;
        if ((*trouble = unknown_byte(tokenizer, &pieces[i].job))) return BPE_UNKNOWN_BYTE;
        if (!add_fragments(&f, &pieces[i].job)) return BPE_NO_MEMORY;
    }
    if (!finish_fragments(&f)) return BPE_NO_MEMORY;
    const query *fresh[MAX_PENDING];
    for (size_t i = 0; i < count; i++) fresh[i] = pieces + i;
    remember(tokenizer->cache, fresh, count);
    return BPE_OK;
}
