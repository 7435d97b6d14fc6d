"""Every number by which gradaudit decides something, with its reason.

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

LOW_PRECISION_EPS = 1e-4  # between float32's epsilon and float16's
SINGLE_PRECISION_EPS = 1e-10  # between float64's epsilon and float32's
TF32_EPS = 2.0**-10  # it keeps ten bits of mantissa
FLOAT64_NOISE = 1e-13  # relative: what a long float64 computation leaves behind
STALLING_ADDENDS = 2**20  # a float32 sum of this many starts to drop its addends

# ---- Noise floors

NOISE_SAMPLES = 3  # jittered repeats; each costs a pass over the disputed part
NOISE_SAMPLES_WHEN_CLOSE = 10
CLEAR_OF_NOISE = 30.0  # below this many times the noise, three samples may be small by chance
ELEMENT_MARGIN = 12.0  # times its noise, for one element among millions to count
TENSOR_MARGIN = 4.0  # times its noise, for a sum over many elements to count
FEWEST_FOR_TENSOR_TEST = 8  # fewer elements do not average out
JITTER_ROUNDINGS = 32  # kernels accumulate many float32 roundings; 16 bits are rounded once
SMALLEST_JITTER = 1e-9  # float64 libraries use series that are good to about this
SMALLEST_ROW_SHARE = 0.1  # a row far smaller than its neighbours may underflow without harm

# ---- Recording

DEEPEST_STACK = 64  # frames kept for each operation; a user's line is always nearer than this
LARGEST_COPIED_CONSTANT = 2**16  # larger frozen tensors are copied only if something writes to them
TAMPER_FACTOR = 1.125  # exact in 16 bits, and visible in any dtype

# ---- The shake

SHAKE_SHARE = 0.25  # of a tensor's RMS: far above rounding, and still a plausible model
SMALLEST_WEIGHT_SCALE = 0.02  # a usual initialisation, for tensors that start at zero
HARD_PUSH = 16  # low precision absorbs some addends by chance; those come loose under this factor
JVP_STEP = 1e-3  # relative, for an operator without a second derivative; float32 resolves it
PASSES_TO_FOLLOW_ALONE = 64  # the budget for following suspects one at a time, in forward passes
CANCELLED_SHARE = 0.05  # a net gradient below this share of its contributions is their rounding
ATTENTION_MASK_VALUE = -1e4  # the mildest constant that libraries mask with
MOST_CASTS_BEFORE_SOFTMAX = 4  # views and casts between a mask and its softmax

# ---- Measuring a black box

# Relative steps, largest first. Each ladder runs from where curvature shows to where rounding does.
STEPS_16_BITS = [2.0**-n for n in range(2, 7)]
STEPS_32_BITS = [2.0**-n for n in range(3, 17, 2)]
STEPS_64_BITS = [1.6e-3 * 4.0**-n for n in range(8)]
RESPONSE_STEP = 2.0**-3  # any dtype resolves it, so it shows which outputs follow an input at all
# A step that only a kernel of this width resolves. Then larger steps, each with how well its slope
# must agree: at these, a narrower dtype turns the function into a staircase.
LINEARITY_64_BITS = (2.0**-30, {2.0**-14: 1e-3, 2.0**-8: 0.05})
LINEARITY_32_BITS = (2.0**-14, {2.0**-8: 0.05})
NEARBY_STEPS = (0.71, 0.87, 1.13, 1.31)  # irregular, so that each rounds differently
SECONDS_FOR_EACH_BLACK_BOX = 2.0  # a fast kernel needs no more
SECONDS_FOR_SLOW_BLACK_BOXES = 30.0  # shared by the others; about as long as people wait for a test
SECONDS_BEFORE_PROGRESS = 3.0
# Two steps that show whether a replayed value is continuous, and one that sees only its slope.
ARBITRATION_STEPS = (1.6e-3, 1e-4, 1e-7)
TANGENT_STEP = 1e-7  # for a float64 replay: near the square root of its epsilon
CLAIM_ROUNDINGS = 256  # a float32 backward recomputes and sums, so it is off by this many
SMALLEST_CLAIM_ERROR = 1e-7  # float64 backwards often hold float32 constants
SMALLEST_RESEMBLANCE = 1e-2  # a wider kernel may differ this much from a float32 one, as TF32 does
STEADY_BEND = (0.75, 1.3)  # a corner's bend keeps its size from step to step; a curve's halves
NEAR_KINK_SHARE = 0.02  # of all products: few elements lie within one small step of a corner
FEWEST_CONVERGENCE_TESTS = 10  # a forward that reads this many scalars iterates to a tolerance
KINK_MARGIN = 1.5  # times the bend, to cover every subgradient
SMALLEST_NUDGED_MAGNITUDE = 1e-30  # so that an exact zero, the usual kink, moves too
MOST_PARAMETERS_TRIED_ALONE = 16  # past this they are named together, which costs no detection
OUTPUT_WEIGHT_SCALE = 0.8  # keeps random gradients away from 1, which a backward may assume

# ---- Calling the loss again

RERUN_STEP_16_BITS, RERUN_STEP = 2.0**-3, 2.0**-9  # of a tensor's RMS: some ten roundings or more
RERUN_SHRINK_16_BITS, RERUN_SHRINK = 4, 64  # a second, smaller step tells a slope from a jump
OBJECTS_SEARCHED = 2000  # for generators, from the loss function outwards; about a millisecond
RERUN_RETRIES = 2  # with smaller steps, where a step leaves the loss's domain
MOST_LINES_TRIED = 8  # past this a finding may name a later read; its verdict stands
MOST_CHANGES_TRIED_ALONE = 4  # enough for the size of what cancels
LARGEST_CANCELLED_SHARE = 0.1  # of the separate effects: the most that rounding can leave
LARGEST_GROSS_SHARE = 0.02  # the same, of the products within one effect
ROUNDINGS_OF_A_CONSTANT = 100  # a constant from outside may have been through a long computation
NUMBERS_COMPARED = 64  # of a tensor, to recognise one that left torch and came back

# ---- Terms and idioms

OPS_IN_A_FORMULA = 12  # from a policy's logarithm, through its ratio, to the advantage
MOST_TERMS = 32  # each costs a backward pass
DOMINATED_BY_CHANCE = 0.05  # the share of weights at which any term outweighs the others
ALONE_BY_CHANCE = 1e-4  # the share at which the others are no more than its rounding
MOST_LEDGER_POINTS = 200  # for each term; the series is thinned beyond that

# ---- Memory

PARTS_OF_A_BUDGET = 3  # stored tensors take one part; the analysis needs the rest
USUAL_HOST_BUDGET = 2 * 2**30  # or half of what the process holds, if that is more
UNKNOWN_HOST_MEMORY = 8 * 2**30  # a small laptop's
TENSORS_AT_WORK = 5  # of the largest size, in the derivative of one operation
COPIES_IN_A_STEP = 4  # of the weights, that a step may allocate: gradients, two moments, an update
SMALLEST_SPILLED_BYTES = 4096  # the record of an operation is as large
BYTES_OF_A_RECORD, LEAST_FOR_RECORDS = 2048, 256 * 2**20
BYTES_BEFORE_MEASURING = 4 * 2**20  # under the default budget
BYTES_BETWEEN_MEASUREMENTS, MEASUREMENTS_PER_CAPACITY = 4 * 2**20, 8  # of what is free
BYTES_AT_ONCE = 4 * 2**20  # of a large tensor that is compared or put back
LEAST_TRIMMED = 8 * 2**20  # the heap may grow by this much before its holes are returned
SPILLED_FOR_A_BYTE_OF_HOLES = 256  # it may grow by more where much is spilled
SPILLED_SHARE_OF_DISK = 0.5  # of its free space

# ---- Reads from the device

FEWEST_READ_AT_ONCE = 2**16  # elements of a tensor on the host: then arithmetic is the larger cost
STUCK_BY_CHANCE = 1 / 16  # up to this share of a tensor, elements are first pushed on their own
MOST_READ_UNREDUCED = 1024
ELEMENTS_IN_DOUBT = (2**18, 2**25)  # the least and the most that may wait for one read
BYTES_FOR_AN_ELEMENT_IN_DOUBT = 32  # its operands wait too

# ---- The watch

FIRST_AUDITED_STEPS, FIRST_CHECKED_STEPS = 2, 10  # most faults are there from the start
AUDIT_TIME_SHARE, CHECK_TIME_SHARE = 0.004, 0.003  # of the run's own time, after those steps
AUDIT_GAP_SPREAD = (0.2, 1.8)  # times the mean gap, so that no loss can foresee an audit
CHECK_GRACE_SECONDS = 0.05  # lets a very short run be checked throughout
SHORTEST_AUDIT_SECONDS = 1e-3  # even a step that cannot be audited must wait its turn
KERNEL_TIME_SHARE, KERNEL_GRACE_SECONDS = 0.002, 0.5  # for measuring a kernel once more
MOST_KERNELS_KEPT = 1024  # kinds of call that were found right
# An unusual step earns an audit: a few at once, then rarely, since some loops always vary.
FREE_SURPRISES, STEPS_PER_SURPRISE = 3, 2000
# Ranks wait for each other, so they must choose the same steps; clocks would not agree.
AUDIT_GAP_ON_RANKS, CHECK_GAP_ON_RANKS = 1000, 50
PLANS_KEPT = 4  # optimizers may be a few steps apart
AUDITS_PER_STEP = 2  # for each place that calls backward: one to an empty .grad, and one that adds
MOST_AUDITS_PER_STEP = 24  # over all places, and enough for an attack of twenty rounds
MOST_BACKWARDS_FOLLOWED = 256  # without any step; a loop that never steps must not stay slow
MOST_EVENTS = 1024  # in one record
# How long the checks wait for what comes only now and then: a generator's turn, a lazy penalty.
STEPS_OF_PATIENCE = 40
MOST_AUDITS_TRIED = 32  # a scaler that starts high may skip twenty steps and more
MOST_PHASES_OF_ONE_LINE = 32  # more than a sweep or a cross-validation has
CHECKS_AFTER_A_CHANGE = 3  # as when a layer is frozen
STEPS_THAT_MAKE_A_HABIT = 3  # once or twice, a batch may be dropped for a reason
CALLERS_COMPARED = 3  # further out, a trainer may reach its last micro-batch by another way
MOST_WRITES = 4096  # remembered with their lines; a few for each parameter
MOST_SAVED_TENSORS = 100_000  # whose checksums are kept, to recognise them when they are loaded
ENTRIES_SEARCHED = 16  # of a list or a dictionary, for a model's name
CHECKSUM_CHUNK = 2**20  # words at a time, so that a checksum needs little memory
WIDTHS_REMEMBERED = 16  # of rows, each with its checksum's multipliers; a model has a handful
FIRST_REPEATED_UPDATES = 3  # the first step makes the state, and the next ones use it
LAST_ELEMENTS_SAMPLED = 16
# Two routes to one gradient or update, in float32: sums in another order, a bias correction.
SAME_GRADIENT_WITHIN = 1e-3
SMALLEST_USUAL_CLIP = 0.01  # no one means a lower threshold for an unscaled gradient
SKIPS_AT_WHICH_TO_AUDIT = (8, 16, 24)  # in a row: to have the line ready if they never end
# No overflow survives this scale. From torch's first scale it takes 26 skips to get there.
COLLAPSED_SCALE, FEWEST_FUTILE_SKIPS = 2.0**-10, 10
MOST_SKIPS_IN_A_ROW = 100  # for a scale that falls slowly or not at all
# Work without gradients may be a target network. Past this it is an evaluation, and is dropped.
MOST_OPS_WITHOUT_GRAD, MOST_BYTES_WITHOUT_GRAD = 5000, 8 * 2**30
MOST_REOPENINGS = 6  # backward calls through one recorded forward, as in a GAN
MOST_OPS_OF_A_REUSED_TAPE = 5000  # in a test, more of them walk only a tape that is this short
MOST_OPS_OF_A_TEST = 200_000  # on one tape; a test without a backward must not fill the memory
OPS_AFTER_LOSS_SCALING = 4  # a scaler's multiplication is among the last of a loss
TYPED_NUMBER_ERROR = 2e-7  # a constant typed with four digits is this close to them in float32
SAVE_TIME_SHARE, SECONDS_BETWEEN_SAVES = 0.001, 30.0  # the report on disk is never older
STEPS_WITHOUT_MOVING = 4  # in a row, before updates count as lost
STEPS_LEFT_ALONE = 8  # after a parameter has moved, to save time
LEAST_SHARE_MOVING = 0.01  # bfloat16 at a small rate still moves 15% of weights in a step
NEGLIGIBLE_GRADIENT = 1e-4  # of the largest: rounding noise, as of a bias before a norm

# ---- Tripwires and the guard

FREE_TRIPS = 32  # audits and waits that tripped wires may bring in a watch, beyond the rare ones
MOST_TRIPS_WAITING = 64
SHAPES_THAT_VARY = 4  # new arrangements of known parts, before a graph counts as one that varies
MOST_NODES_KEPT = 200_000  # in the shapes that are remembered, so as not to split them again
MOST_KINDS_OF_COMPILED_CALL = 32  # by then torch compiles for any size, or has given up
WAKING_FACTOR = 1000.0  # over the gradient that an audit saw; batches differ by far less
MOST_HELD_BACK_IN_A_ROW = 20  # then the run is not training, and must not seem to
MOST_REFUSALS_LISTED = 10_000

# ---- Several ranks

PATIENCE_SECONDS = 30.0  # how long a rank waits for the others, in an audit or at the end
POLL_SECONDS = 0.02
HEARTBEAT_SECONDS = 0.25
SILENCE_SECONDS = 3.0  # after which a rank counts as dead; a garbage collection is over sooner
FIRST_POLL_SECONDS = 5e-5  # ranks reach a step together, so a vote is seldom waited for
MOST_WAITING_COMPARISONS = 64
SHORT_PATIENCE_SECONDS = 2.0  # for ranks that may not be auditing this backward at all
SKETCH_SIZE = 8  # random projections that stand for one gradient
RANKS_AGREE_WITHIN = 1e-3  # relative: an all-reduce may add in another order on each rank

# ---- The diff

SAVED_ROUNDINGS = 1.5  # saving rounds each side once, and the fitted decay inherits some of that
# Training rounds on every step. How much that adds up to is read from the quieter idle rows.
QUIET_QUANTILE = 0.25
MOST_DRIFT_16_BITS, MOST_DRIFT = 0.1, 0.02  # more than this is training, not rounding
UNRELATED_COSINE = 0.1  # random rows of a hundred elements or more stay below it
FEWEST_IDLE_ROWS_TO_GENERALISE = 4  # "most of them moved" says nothing of fewer
ROWS_COMPARED_FOR_TYING = 16  # trained tables that agree on these are one table
TOP_ROWS, BANDS_OF_ROWS = 8, 64  # what a report keeps of each tensor's movement
ELEMENTS_READ_AT_ONCE = 2**20
BYTES_PER_MAPPING = 2**26  # pages of a file count as ours until it is mapped afresh
PREFIXES_TRIED = 8  # a wrapper's prefix is among the commonest
CHARACTERS_READ_AT_ONCE = 2**16  # a tokenizer needs some 200 bytes for each
CHARACTERS_READ_TWICE = 2**10  # where a text is cut; longer than any token
CSV_ROWS_SAMPLED = 50
CHARACTERS_QUOTED = 30  # of a word that is no token id

# ---- What the diff refuses. docs/diff.md states these

DEEPEST_NESTING = 100  # a tool's JSON schema has about ten levels
MOST_TENSORS = 1_000_000  # the largest mixtures of experts have 200,000
LONGEST_NAME = 1000  # of a tensor; a LoRA deep in a model of images and text has 150
# Shared layers, sparse and expanded tensors describe more than they store, but not this much more.
ELEMENTS_PER_STORED_BYTE, ELEMENTS_NOT_STORED = 64, 2**28
WIDEST_ROW = 2**28  # one expert of Mixtral 8x22B has 201 million elements
MOST_TOKENS = 2**24  # rows of a table, and different ids; a large vocabulary has 262,144
LONGEST_RECORD = 2**27  # characters in a line, a cell or a JSON value; a book has a million
MOST_TEMPLATE_GROWTH, MOST_TEMPLATE_TEXT = 16, 2**17  # times the chat, and characters beyond that
WORKER_BYTES = 2**31
SECONDS_FOR_A_TEMPLATE = SECONDS_FOR_A_PATTERN = 3.0  # either takes milliseconds
SECONDS_FOR_A_PICKLE = 5.0  # without its tensors' values, which is most of a file
SECONDS_FOR_AN_ARCHITECTURE = 10.0  # DeepSeek-V3 without its weights is built in half a second
