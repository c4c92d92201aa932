/* Two batches in flight, each on a stream of its own. Their lanes share no memory, so all that one can do to the other
 * is to take the multiprocessors that it needs. A program that waits keeps its place; any other kernel needs one
 * multiprocessor for a moment.
 *
 * Set RANKS, ROUNDS and MULTIPROCESSORS with -D. Each WITHOUT_* removes one safeguard.
 */

#define LANES 2
#ifdef WITHOUT_WAITER_LIMIT
#define MOST_WAITING MULTIPROCESSORS
#else
#define MOST_WAITING ((MULTIPROCESSORS - 1) / LANES)
#endif

byte idle[RANKS] = MULTIPROCESSORS;
/* How many of its `arrived` and `ready` flags a rank has raised on a lane. */
byte raised[RANKS * LANES];

#define RAISED(peer) (raised[(peer) * LANES + lane] >= half)
#define ALL_RAISED (RAISED(0) && RAISED(1) && RAISED(RANKS - 1))

proctype stream(byte rank, lane) {
    byte half, held;
    do
    :: half < 2 * ROUNDS ->
        /* The send half; or the experts, and `ready`. */
        d_step { idle[rank] > 0 -> half++; raised[rank * LANES + lane] = half };
        do
        :: d_step { held < MOST_WAITING && idle[rank] > 0 -> held++; idle[rank]-- }
#ifdef WITHOUT_LATE_LAUNCH
        /* A waiting kernel lets the next one start, whose programs take places and wait for it. */
        :: d_step { held > 0 && idle[rank] > 0 -> held++; idle[rank]-- }
#endif
        :: atomic { held > 0 && ALL_RAISED -> idle[rank] = idle[rank] + held; held = 0; break }
        od
    :: else -> break
    od
}

init {
    byte n;
    atomic { for (n : 0 .. RANKS * LANES - 1) { run stream(n / LANES, n % LANES) } }
}
