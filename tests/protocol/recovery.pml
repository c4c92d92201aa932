/* `recover`: the last rank dies or falls behind at any moment, and the other two go on without it.
 *
 * The steps are one-sided, with a return by pick, since there a late rank writes to a place that another takes over.
 * Each rank has one token with one pick, which the last rank serves while it is live, and afterwards rank 0.
 * Set ROUNDS, the steps before and after the recovery, with -D. Each WITHOUT_* removes one safeguard.
 */

#define LAST 2
#define GONE 255
#define STAMP (16 * era + step)

/* A rank that is dropped keeps the memory of era 0. */
#ifdef WITHOUT_NEW_MEMORY
#define MEMORY 0
#else
#define MEMORY era
#endif
#define AT(owner, peer) (9 * MEMORY + 3 * (owner) + (peer))
#define ROOM(owner) room[3 * MEMORY + (owner)]

byte arrived[18], ready[18], inbox[18], room[6];
bool farewell[18];
byte have_met, have_started;
hidden byte stale, j;

#define IS_LIVE(peer) (era == 0 || peer != LAST)
#define SERVES (rank == (era == 0 -> LAST : 0))

#define MAY_DIE if :: rank == LAST -> goto halted :: true fi
/* What goes to a lost rank lands in the dump. */
#define FOR_EACH_RANK(ACCESS) \
    do \
    :: peer <= LAST -> MAY_DIE; d_step { if :: IS_LIVE(peer) -> ACCESS :: else fi; peer++ } \
    :: else -> peer = 0; break \
    od; \
    skip

/* A wait knows nothing of who is live. It reads flags and farewells. */
#define IS_UP(flags, peer) (flags[AT(rank, peer)] >= step)
#define ALL_UP(flags) (IS_UP(flags, 0) && IS_UP(flags, 1) && IS_UP(flags, 2))
#define HAS_LEFT(flags, peer) (!IS_UP(flags, peer) && farewell[AT(rank, peer)])
#define WAIT(flags) \
    if \
    :: ALL_UP(flags) \
    :: HAS_LEFT(flags, 0) || HAS_LEFT(flags, 1) || HAS_LEFT(flags, 2) -> stale = era; assert(!stale); goto stopped \
    :: era == 0 && !IS_UP(flags, LAST) -> goto stopped \
    fi

proctype stream(byte rank) {
    byte era, step, peer;
steps:
    do
    :: step < ROUNDS ->
        step++;
        FOR_EACH_RANK(inbox[AT(peer, rank)] = STAMP; arrived[AT(peer, rank)] = step);
        WAIT(arrived);
        d_step {
            for (j : 0 .. LAST) {
                stale = arrived[AT(rank, j)] != GONE && inbox[AT(rank, j)] != STAMP;
                assert(!stale)
            };
            skip
        };
        FOR_EACH_RANK(if :: SERVES -> ROOM(peer) = STAMP :: else fi; ready[AT(peer, rank)] = step);
        WAIT(ready);
        d_step { stale = ROOM(rank) != STAMP; assert(!stale) }
    :: else -> break
    od;
    if :: era == 1 -> goto halted :: else fi;
stopped:
    FOR_EACH_RANK(farewell[AT(peer, rank)] = true);
    if :: rank == LAST -> goto halted :: else fi;
    have_met++;
    have_met == 2;
    d_step {
        era = 1;
        step = 0;
        for (j : 0 .. LAST) { arrived[AT(rank, j)] = 0; ready[AT(rank, j)] = 0; farewell[AT(rank, j)] = false };
#ifndef WITHOUT_GONE_FLAGS
        arrived[AT(rank, LAST)] = GONE;
        ready[AT(rank, LAST)] = GONE;
#endif
        have_started++
    };
#ifndef WITHOUT_COMMON_START
    have_started == 2;
#endif
    goto steps;
halted:
    skip
}

init { atomic { run stream(0); run stream(1); run stream(2) } }
