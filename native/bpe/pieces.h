/* pieces.c: the tokens of pieces that the cache does not have. */
#ifndef BPE_PIECES_H
#define BPE_PIECES_H

#include "cache.h"

enum { MAX_FRAGMENTS = 256 };

/* The pieces are located, and in text order. `end` is where the readable bytes end. On failure,
 * `trouble` says where. */
bpe_status resolve(const bpe *tokenizer, query *pieces, size_t count, const uint8_t *end,
                   const uint8_t **trouble);

#endif
