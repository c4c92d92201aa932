/* The one-sided protocol with a return by pick: dispatch_kernel, the experts, and pick_return_kernel.
 *
 * Set SENDERS, the pushing programs of a launch, with -D. With SKIPS, the ranks may agree on steps with no return.
 * Every token has a pick on every rank: a narrower route only leaves out accesses.
 */

#include "common.pml"

#define ROW(owner, source, token) (AT(owner, source) * MOST_TOKENS + (token))
byte inbox[RANKS * RANKS * MOST_TOKENS], room[RANKS * RANKS * MOST_TOKENS];

/* The rows of each peer that have a result. A failed wait leaves none. */
byte live[RANKS * RANKS];
byte launched[RANKS], arrivals[RANKS], running[RANKS];
/* Bit n says that step n has no return. The headers make the ranks agree on it. */
byte skipped;

#define STORE_ROWS(peer) \
    for (i : 0 .. tokens[rank] - 1) { WRITE(inbox[ROW(peer, rank, i)], step) }; \
    POST_HEADER(peer)

#define RUN_EXPERTS(peer) \
    READ(header_step[AT(rank, peer)], step); \
    for (i : 0 .. header_tokens[AT(rank, peer)] - 1) { READ(inbox[ROW(rank, peer, i)], step) }; \
    live[AT(rank, peer)] = ((skipped >> step) & 1 -> 0 : header_tokens[AT(rank, peer)]); \
    header_tokens[AT(rank, peer)] = 0

#define PUSH(peer) \
    i = program; \
    do \
    :: i < live[AT(rank, peer)] -> WRITE(room[ROW(peer, rank, i)], launched[rank]); i = i + SENDERS \
    :: else -> break \
    od; \
    skip

#define ADD_UP(peer) for (i : 0 .. tokens[rank] - 1) { READ(room[ROW(rank, peer, i)], step) }; skip
#define FORGET(peer) live[AT(rank, peer)] = 0
#define JUNK 255
#define SPOIL(peer) room[ROW(peer, rank, 0)] = JUNK

/* The send half of the return. It runs beside the wait half, as in a fused launch. */
proctype pusher(byte rank, program) {
    byte step, todo;
    bool is_last;
end:
    do
    :: d_step { launched[rank] > step -> step++ };
        FOR_ALL_RANKS(PUSH);
        d_step {
#ifdef WITHOUT_ARRIVAL_COUNT
            is_last = (program == SENDERS - 1)
#else
            is_last = (arrivals[rank] == SENDERS - 1);
            arrivals[rank]++
#endif
        };
        if
        :: is_last -> RAISE_ON_ALL_RANKS(RAISE_READY); d_step { arrivals[rank] = 0; is_last = false; running[rank]-- }
        :: else -> running[rank]--
        fi
    od
}

proctype stream(byte rank) {
    byte step, todo;
    do
    :: step < ROUNDS ->
        MAY_REFUSE;
        atomic { step++; CHOOSE_TOKENS };
        FOR_ALL_RANKS(STORE_ROWS);
        RAISE_ON_ALL_RANKS(RAISE_ARRIVED);
        WAIT_FOR_ALL_RANKS(ARRIVED);
        FOR_ALL_RANKS(RUN_EXPERTS);
        MAY_REFUSE;
        d_step { launched[rank] = step; running[rank] = SENDERS };
        WAIT_FOR_ALL_RANKS(READY);
        if :: (skipped >> step) & 1 :: else -> FOR_ALL_RANKS(ADD_UP) fi;
        running[rank] == 0;
        FOR_ALL_RANKS(FORGET);
        tokens[rank] = 0
    :: else -> break
    od;
    farewell[rank] = true;
    goto halted;
failed:
    farewell[rank] = true;
#ifdef WITHOUT_DEAD_ROWS
    /* The host may not have noticed, so the return of this step and of later ones still runs. */
    FOR_ALL_RANKS(SPOIL);
#endif
halted:
    ended++
}

init {
    byte n;
    atomic {
#ifdef SKIPS
        select (n : 0 .. (1 << ROUNDS) - 1);
        skipped = n << 1;
#endif
        for (n : 0 .. RANKS - 1) { run stream(n) };
        for (n : 0 .. RANKS * SENDERS - 1) { run pusher(n / SENDERS, n % SENDERS) }
    };
    /* In the end, every row that was written must have been read. */
    ended == RANKS;
    d_step {
        for (i : 0 .. RANKS * RANKS * MOST_TOKENS - 1) { assert(faulted || inbox[i] + room[i] == EMPTY) };
        skip
    }
}
