"""The numbers that several files decide by. One that a single file uses stands in that file.

None is a tolerance for users to set. Tolerances come from the run itself, as multiples of its own
rounding; these are the multiples, the shares and the budgets. Never loosen one to pass a case.
"""

# ---- Shares and factors that many decisions have in common

MAJORITY = 0.5  # "most of the elements"
EXPLAINED_SHARE = 0.5  # an explanation counts if it leaves at most this much of a difference
DOMINANCE = 2.0  # one quantity outweighs another
EQUAL_WITHIN = 1.01  # two sizes are the same, but for the rounding of 16 bits
NEARLY_ALL = 0.9
# A real change is at least this many representable steps; below that, rounding can hide it.
FAR_ABOVE_RESOLUTION = 64
# Times a dtype's epsilon: more than a long chain of honest roundings adds up to.
FAR_ABOVE_ROUNDING = 1000
ROUNDINGS_OF_A_SUM = 4  # times epsilon: what one scaling or a few additions leave behind
ROUNDINGS_OF_A_DIFFERENCE = 8  # the same, for the difference of two such results
ROUNDINGS_OF_A_KERNEL = 16  # the same, for a float32 kernel that accumulates
# Below this share of the total, a term changes no digit that people log.
INVISIBLE_SHARE = 1e-5
# A measurement or a formula whose own error is this share of the signal proves nothing.
USELESS_ERROR_SHARE = 0.25
# Honest bfloat16 is off by up to 12% on a row; real losses of gradient start near 80%.
LOST_SHARE = 0.3
DIRECTIONS_TRIED = 3  # one random direction misses by chance; three hardly ever do
SAMPLED_ELEMENTS = 4096  # enough for a median or a share, at a cost that does not grow

# ---- Dtypes

SINGLE_PRECISION_EPS = 1e-10  # between float64's epsilon and float32's
FLOAT64_NOISE = 1e-13  # relative: what a long float64 computation leaves behind

# ---- Noise floors

NOISE_SAMPLES = 3  # jittered repeats; each costs a pass over the disputed part
CLEAR_OF_NOISE = 30.0  # below this many times the noise, three samples may be small by chance
TENSOR_MARGIN = 4.0  # times its noise, for a sum over many elements to count
JITTER_ROUNDINGS = 32  # kernels accumulate many float32 roundings; 16 bits are rounded once
SMALLEST_ROW_SHARE = 0.1  # a row far smaller than its neighbours may underflow without harm

# ---- Recording

LARGEST_COPIED_CONSTANT = 2**16  # larger frozen tensors are copied only if something writes to them

# ---- The shake

SHAKE_SHARE = 0.25  # of a tensor's RMS: far above rounding, and still a plausible model
SMALLEST_WEIGHT_SCALE = 0.02  # a usual initialisation, for tensors that start at zero
HARD_PUSH = 16  # low precision absorbs some addends by chance; those come loose under this factor
JVP_STEP = 1e-3  # relative, for an operator without a second derivative; float32 resolves it
PASSES_TO_FOLLOW_ALONE = 64  # the budget for following suspects one at a time, in forward passes

# ---- Measuring a black box

CLAIM_ROUNDINGS = 256  # a float32 backward recomputes and sums, so it is off by this many
MOST_PARAMETERS_TRIED_ALONE = 16  # past this they are named together, which costs no detection

# ---- Calling the loss again

NUMBERS_COMPARED = 64  # of a tensor, to recognise one that left torch and came back

# ---- Terms and idioms

MOST_TERMS = 32  # each costs a backward pass

# ---- Memory

TENSORS_AT_WORK = 5  # of the largest size, in the derivative of one operation
BYTES_BETWEEN_MEASUREMENTS = 4 * 2**20  # of what is free
LEAST_TRIMMED = 8 * 2**20  # the heap may grow by this much before its holes are returned

# ---- Reads from the device

ELEMENTS_IN_DOUBT = (2**18, 2**25)  # the least and the most that may wait for one read

# ---- The watch

STEPS_BETWEEN_OPTIMIZERS = 4  # optimizers of one run may be a few steps apart
# How long the checks wait for what comes only now and then: a generator's turn, a lazy penalty.
STEPS_OF_PATIENCE = 40
STEPS_THAT_MAKE_A_HABIT = 3  # once or twice, a batch may be dropped for a reason
MOST_WRITES = 4096  # remembered with their lines; a few for each parameter
CHECKSUM_CHUNK = 2**20  # words at a time, so that a checksum needs little memory
# Two routes to one gradient or update, in float32: sums in another order, a bias correction.
SAME_GRADIENT_WITHIN = 1e-3
LEAST_SHARE_MOVING = 0.01  # bfloat16 at a small rate still moves 15% of weights in a step
NEGLIGIBLE_GRADIENT = 1e-4  # of the largest: rounding noise, as of a bias before a norm

# ---- Several ranks

PATIENCE_SECONDS = 30.0  # how long a rank waits for the others, in an audit or at the end
POLL_SECONDS = 0.02
SKETCH_SIZE = 8  # random projections that stand for one gradient
RANKS_AGREE_WITHIN = 1e-3  # relative: an all-reduce may add in another order on each rank

# ---- The diff

CHARACTERS_READ_AT_ONCE = 2**16  # a tokenizer needs some 200 bytes for each
CHARACTERS_READ_TWICE = 2**10  # where a text is cut; longer than any token
CSV_ROWS_SAMPLED = 50

# ---- What the diff refuses. docs/diff.md states these

DEEPEST_NESTING = 100  # a tool's JSON schema has about ten levels
MOST_TENSORS = 1_000_000  # the largest mixtures of experts have 200,000
MOST_TOKENS = 2**24  # rows of a table, and different ids; a large vocabulary has 262,144
LONGEST_RECORD = 2**27  # characters in a line, a cell or a JSON value; a book has a million
SECONDS_FOR_A_WORKER = 3.0  # to render a template or match a pattern, which takes milliseconds
