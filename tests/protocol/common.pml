/* What both protocols share: slots, flags, headers and farewells. See docs/protocols.md.
 *
 * Set with -D: RANKS, ROUNDS, COUNTS (bit n allows a rank to hold n tokens in a step) and MOST_TOKENS.
 * REFUSALS lets a rank give up before any prepare or finalize, and TIMEOUTS in any wait. One of these happens in a
 * run at most. Each WITHOUT_* removes one safeguard.
 */

#define EVERYONE ((1 << RANKS) - 1)
#define AT(owner, peer) ((owner) * RANKS + (peer))

/* A slot holds a stamp that says which write it was, or EMPTY once that write has been read. */
#define EMPTY 0
#define WRITE(slot, stamp) overwritten = (slot != EMPTY); assert(!overwritten); slot = stamp
#define CHECK(slot, stamp) stale = (slot != stamp); assert(!stale)
#define READ(slot, stamp) CHECK(slot, stamp); slot = EMPTY
hidden byte overwritten, stale, i, j;

/* These are indexed by AT(the rank whose memory it is, the rank that writes it). */
byte arrived[RANKS * RANKS], ready[RANKS * RANKS];
byte header_step[RANKS * RANKS], header_tokens[RANKS * RANKS];

bool farewell[RANKS], faulted, timed_out;
byte tokens[RANKS], ended;

/* The threads of a program raise their flags one at a time, in any order. */
#define TURN(RAISE, peer) d_step { (todo >> peer) & 1 -> RAISE(peer); todo = todo ^ (1 << peer) }
#if RANKS == 2
#define TURNS(RAISE) :: TURN(RAISE, 0) :: TURN(RAISE, 1)
#else
#define TURNS(RAISE) :: TURN(RAISE, 0) :: TURN(RAISE, 1) :: TURN(RAISE, 2)
#endif
#define RAISE_ON_ALL_RANKS(RAISE) todo = EVERYONE; do TURNS(RAISE) :: todo == 0 -> break od; skip

/* Accesses with no flag between them are one step. It may still run as early or as late as any of them could. */
#define FOR_ALL_RANKS(ACCESS) d_step { for (j : 0 .. RANKS - 1) { ACCESS(j) }; skip }

#define POST_HEADER(peer) WRITE(header_step[AT(peer, rank)], step); header_tokens[AT(peer, rank)] = tokens[rank]
#define RAISE_ARRIVED(peer) arrived[AT(peer, rank)] = step
#define RAISE_READY(peer) ready[AT(peer, rank)] = step

/* Without TIMEOUTS, a wait that only a timeout would end is a deadlock. */
#ifdef WITHOUT_FAREWELL
#define ENDS(raised, peer) (raised)
#else
#define ENDS(raised, peer) ((raised) || farewell[peer])
#endif

#ifdef WITHOUT_ARRIVED
#define ARRIVED(peer) (peer != rank || arrived[AT(rank, peer)] >= step)
#else
#define ARRIVED(peer) (arrived[AT(rank, peer)] >= step)
#endif
#ifdef WITHOUT_READY
#define READY(peer) true
#else
#define READY(peer) (ready[AT(rank, peer)] >= step)
#endif

#define LAST (RANKS - 1)
#define ALL(RAISED) (RAISED(0) && RAISED(1) && RAISED(LAST))
#define ALL_END(RAISED) (ENDS(RAISED(0), 0) && ENDS(RAISED(1), 1) && ENDS(RAISED(LAST), LAST))

/* A peer that merely finished and closed must never fail a wait. */
#define FAIL atomic { assert(faulted); goto failed }
#ifdef TIMEOUTS
#define TIME_OUT(raised) atomic { !faulted && !(raised) -> faulted = true; timed_out = true; goto failed }
#else
#define TIME_OUT(raised) false
#endif

/* A farewell for a timeout fails a wait even if the flags are there. */
#define HEARD_OF_TIMEOUT (timed_out && (farewell[0] || farewell[1] || farewell[LAST]))
#define WAIT_FOR_ALL_RANKS(RAISED) \
    if \
    :: ALL(RAISED) && !HEARD_OF_TIMEOUT \
    :: ALL_END(RAISED) && (!ALL(RAISED) || HEARD_OF_TIMEOUT) -> FAIL \
    :: TIME_OUT(ALL(RAISED)) \
    fi

#ifdef REFUSALS
#define MAY_REFUSE if :: atomic { !faulted -> faulted = true; farewell[rank] = true; goto halted } :: true fi
#else
#define MAY_REFUSE skip
#endif

#define ALLOW(n) :: (COUNTS >> n) & 1 -> tokens[rank] = n
#define CHOOSE_TOKENS atomic { if ALLOW(0) ALLOW(1) ALLOW(2) ALLOW(3) ALLOW(4) ALLOW(5) ALLOW(6) fi }
