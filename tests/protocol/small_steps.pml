/* Small steps in flagged words, in any order with larger one-sided ones: small_dispatch_kernel and small_return_kernel.
 *
 * A small step's stores have no fence between them, so a sender makes them in any order. A rank has one token or
 * none. Set PERIOD with -D. With MISMATCHES, one rank may take the other protocol in one step.
 */

#include "common.pml"

/* A flagged word is a flag and a slot. Reading it empties the slot and leaves the flag, as memory does. */
byte started[RANKS * RANKS];
byte header_flag[RANKS * RANKS], small_header[RANKS * RANKS], small_tokens[RANKS * RANKS];
byte value_flag[RANKS * RANKS], value[RANKS * RANKS], sum_flag[RANKS * RANKS], sum[RANKS * RANKS];
byte inbox[RANKS * RANKS], outbox[RANKS * RANKS];

/* Bit s says that step s is small. */
byte small_steps;
byte flag[RANKS], launched[RANKS];
bool is_small[RANKS], is_returning[RANKS], sending[RANKS], voided[RANKS];

#ifdef WITHOUT_CLEARING
#define CLEAR(flags, slots, peer) skip
#else
#define CLEAR(flags, slots, peer) WRITE(slots[AT(rank, peer)], EMPTY); flags[AT(rank, peer)] = 0
#endif
#define CLEAR_SUMS(peer) CLEAR(sum_flag, sum, peer)
#define CLEAR_RECORDS(peer) CLEAR(header_flag, small_header, peer); CLEAR(value_flag, value, peer)

#define RAISE_STARTED(peer) started[AT(peer, rank)] = step
#define STARTED(peer) (started[AT(rank, peer)] >= step)
#define SEND_HEADER(peer) \
    WRITE(small_header[AT(peer, rank)], step); \
    small_tokens[AT(peer, rank)] = tokens[rank]; \
    header_flag[AT(peer, rank)] = flag[rank]
#define SEND_VALUE(peer) \
    if :: tokens[rank] -> WRITE(value[AT(peer, rank)], step); value_flag[AT(peer, rank)] = flag[rank] :: else fi
#define PUSH_SUM(peer) \
    if \
    :: outbox[AT(rank, peer)] != EMPTY -> \
        WRITE(sum[AT(peer, rank)], outbox[AT(rank, peer)]); \
        outbox[AT(rank, peer)] = EMPTY; \
        sum_flag[AT(peer, rank)] = flag[rank] \
    :: else \
    fi
#define STORE_ROW(peer) POST_HEADER(peer); if :: tokens[rank] -> WRITE(inbox[AT(peer, rank)], step) :: else fi

/* Three kinds of store to each rank, in any order. */
#define STORE(ACCESS, kind, peer) \
    d_step { (stores >> (kind * RANKS + peer)) & 1 -> ACCESS(peer); stores = stores ^ (1 << (kind * RANKS + peer)) }
#if RANKS == 2
#define STORES(ACCESS, kind) :: STORE(ACCESS, kind, 0) :: STORE(ACCESS, kind, 1)
#else
#define STORES(ACCESS, kind) :: STORE(ACCESS, kind, 0) :: STORE(ACCESS, kind, 1) :: STORE(ACCESS, kind, 2)
#endif
#define KINDS(count) ((1 << (count * RANKS)) - 1)

/* The send half of each launch, which runs beside the wait half. */
proctype sender(byte rank) {
    byte step;
    short stores;
end:
    do
    :: sending[rank] ->
        step = launched[rank];
        if
        :: is_returning[rank] ->
            if :: flag[rank] == PERIOD -> FOR_ALL_RANKS(CLEAR_RECORDS) :: else fi;
            stores = KINDS(2);
            do STORES(RAISE_READY, 0) STORES(PUSH_SUM, 1) :: stores == 0 -> break od
        :: !is_returning[rank] && is_small[rank] ->
            if :: flag[rank] == 1 -> FOR_ALL_RANKS(CLEAR_SUMS) :: else fi;
            stores = KINDS(3);
            do STORES(RAISE_STARTED, 0) STORES(SEND_HEADER, 1) STORES(SEND_VALUE, 2) :: stores == 0 -> break od
        :: else ->
            FOR_ALL_RANKS(STORE_ROW);
#ifdef WITHOUT_STARTED
            stores = KINDS(1);
#else
            stores = KINDS(2);
#endif
            do STORES(RAISE_ARRIVED, 0) STORES(RAISE_STARTED, 1) :: stores == 0 -> break od
        fi;
        sending[rank] = false
    od
}

#define IS_LARGER(peer) (arrived[AT(rank, peer)] == step)
#define HAS_HEADER(peer) (header_flag[AT(rank, peer)] == flag[rank] || IS_LARGER(peer))
#define HAS_VALUE(peer) (!small_tokens[AT(rank, peer)] || value_flag[AT(rank, peer)] == flag[rank])
#define HAS_SUM(peer) (!tokens[rank] || sum_flag[AT(rank, peer)] == flag[rank])
/* Only a timeout, or the farewell that this rank's own watcher leaves, ends a poll. */
#define POLL(HAS) if :: ALL(HAS) :: TIME_OUT(ALL(HAS)) fi

#define COPY_IN(peer) \
    READ(small_header[AT(rank, peer)], step); \
    WRITE(header_step[AT(rank, peer)], step); \
    header_tokens[AT(rank, peer)] = small_tokens[AT(rank, peer)]; \
    if :: small_tokens[AT(rank, peer)] -> READ(value[AT(rank, peer)], step); WRITE(inbox[AT(rank, peer)], step) :: else fi; \
    small_tokens[AT(rank, peer)] = 0
#define RUN_EXPERTS(peer) \
    READ(header_step[AT(rank, peer)], step); \
    if :: header_tokens[AT(rank, peer)] -> READ(inbox[AT(rank, peer)], step); WRITE(outbox[AT(rank, peer)], step) :: else fi; \
    header_tokens[AT(rank, peer)] = 0
#define TAKE_SUM(peer) if :: tokens[rank] -> READ(sum[AT(rank, peer)], step) :: else fi
#define PULL_SUM(peer) \
    if :: tokens[rank] -> wrong = wrong || outbox[AT(peer, rank)] != step; outbox[AT(peer, rank)] = EMPTY :: else fi
#define JUNK 255
#define VOID(peer) voided[peer] = true
#define SPOIL(peer) outbox[AT(rank, peer)] = JUNK

proctype stream(byte rank) {
    byte step, todo;
    bool wrong;
    do
    :: step < ROUNDS ->
        MAY_REFUSE;
        atomic {
            step++;
            is_small[rank] = (small_steps >> step) & 1;
#ifdef MISMATCHES
            if :: !faulted -> faulted = true; is_small[rank] = !is_small[rank] :: true fi;
#endif
            if :: is_small[rank] -> flag[rank] = flag[rank] % PERIOD + 1 :: else fi;
            CHOOSE_TOKENS;
            launched[rank] = step;
            is_returning[rank] = false;
            sending[rank] = true
        };
        if
        :: is_small[rank] ->
            WAIT_FOR_ALL_RANKS(STARTED);
            POLL(HAS_HEADER);
            if :: IS_LARGER(0) || IS_LARGER(1) || IS_LARGER(LAST) -> FAIL :: else fi;
            POLL(HAS_VALUE);
            FOR_ALL_RANKS(COPY_IN)
        :: else -> WAIT_FOR_ALL_RANKS(ARRIVED)
        fi;
        !sending[rank];
        FOR_ALL_RANKS(RUN_EXPERTS);
        MAY_REFUSE;
        if
        :: is_small[rank] ->
            d_step { is_returning[rank] = true; sending[rank] = true };
            WAIT_FOR_ALL_RANKS(READY);
            POLL(HAS_SUM);
            FOR_ALL_RANKS(TAKE_SUM);
            !sending[rank]
        :: else ->
            RAISE_ON_ALL_RANKS(RAISE_READY);
            WAIT_FOR_ALL_RANKS(READY);
            FOR_ALL_RANKS(PULL_SUM);
            atomic { if :: voided[rank] -> wrong = false; FAIL :: else -> CHECK(wrong, false) fi }
        fi;
        tokens[rank] = 0
    :: else -> break
    od;
    farewell[rank] = true;
    goto halted;
failed:
    RAISE_ON_ALL_RANKS(VOID);
    farewell[rank] = true;
    !sending[rank];
    FOR_ALL_RANKS(SPOIL);
halted:
    ended++
}

init {
    byte n;
    atomic {
        for (n : 1 .. ROUNDS) { if :: small_steps = small_steps | (1 << n) :: true fi };
        for (n : 0 .. RANKS - 1) { run stream(n); run sender(n) }
    };
    ended == RANKS;
    d_step {
        for (i : 0 .. RANKS * RANKS - 1) { assert(faulted || inbox[i] + outbox[i] + value[i] + sum[i] == EMPTY) };
        skip
    }
}
