"""What each rule means, what usually causes it and how to fix it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RuleText:
    meaning: str
    causes: tuple[str, ...]
    fixes: tuple[str, ...]


_ACCEPT = (
    'If it is deliberate, wrap the line in gradaudit.intended("why"), or let gradaudit accept '
    "add an entry under [[tool.gradaudit.accept]] in pyproject.toml."
)

RULES = {
    "phantom-gradient": RuleText(
        "Rounding erased a value whose gradient still flows.",
        (
            "A large number is added and taken away again, as in (C + w) - C. The value no longer "
            "follows w, and autograd still differentiates both steps.",
            "An attention row is fully masked, as with left padding and eager attention, so the "
            "mask absorbs the scores.",
            "A saturating formula, such as log(1 + exp(x)), that a constant holds in its flat "
            "region or that the loss magnifies there. One that training has saturated is honest.",
            "A watch also finds such a term while its weight is 0. That is a warning where it "
            "can tell when the term wakes, and an error inside a layer or compiled code.",
        ),
        (
            "If you did not write the line, find out who did: such a term can steer weights "
            "while it logs 0.0.",
            "Use a form without cancellation (log1p, expm1, softplus), or a wider dtype.",
            "For attention, pad on the right or use scaled_dot_product_attention.",
        ),
    ),
    "detached": RuleText(
        "The value depends on weights through a path that autograd does not follow.",
        (
            "detach(), .data, no_grad or inference_mode on the way to the loss.",
            "A number leaves through .item(), NumPy or torch.tensor([...]) and comes back.",
            "A reentrant checkpoint none of whose inputs requires a gradient.",
            "A plain collective takes a value to other ranks, whose losses send no gradient back.",
            "A tensor is made inside a Function's forward or a reentrant checkpoint, and is used "
            "outside it: by a second derivative, or by a later block.",
            "By design: straight-through estimators, target networks, policy ratios.",
        ),
        (
            "Keep the path in tensors: torch.stack for torch.tensor, use_reentrant=False.",
            _ACCEPT,
        ),
    ),
    "wrong-backward": RuleText(
        "A backward, hook or recomputation returns something other than the derivative.",
        (
            "A custom backward has a wrong formula, or ignores or misreads its upstream gradient.",
            "A hook changes a gradient.",
            "The backward of a collective sums too often, or not at all, for the job's loss.",
            "A checkpoint recomputes other values, such as a new dropout mask.",
            "A kernel overwrites a tensor that an earlier operation saved for its backward.",
            "A backward overwrites the gradient that it is given, which another branch shares.",
            "Several values are scattered to one slot, and all get the gradient of the last.",
            "A built-in formula is used outside its domain, as ctc_loss on unnormalised scores.",
        ),
        ("Test the operator alone with gradaudit.assert_op(fn, inputs).", _ACCEPT),
    ),
    "reference-mismatch": RuleText(
        "An operator, a loss or a step differs from its reference by more than rounding.",
        (
            "A mask, a label or a position lets padding or another document into the loss.",
            "The loss is divided by another count: of tokens, micro-batches or ranks.",
            "The forward is wrong, and the backward is the derivative of that wrong forward.",
            "The kernel ignores strides, or takes another path when an input is frozen.",
            "The kernel computes in a narrower dtype than the reference does.",
        ),
        (
            "Start at the named module or elements. A last row or column points at a mask or a "
            "block size, and a round factor at a count.",
            "If the narrower arithmetic is meant, make the reference cast in the same way.",
        ),
    ),
    "outlier": RuleText(
        "Between two checkpoints, a tensor or a row moved far beyond its peers or its own size.",
        (
            "A conversion scaled a layer, or loaded it from another model.",
            "A layer or a token was initialised anew.",
        ),
        ("Find what wrote to these weights. Training seldom moves one part so far alone.",),
    ),
    "missing-tensor": RuleText(
        "A tensor of the earlier checkpoint is not in the later one, and nothing replaces it.",
        ("A shard was lost, or a name was changed in a conversion.",),
        ("Save the model again, and load it with strict=True.",),
    ),
    "precision-loss": RuleText(
        "Low precision lost far more of the gradient than rounding explains.",
        (
            "Many small gradients are summed in bfloat16 or float16, and the sum stalls.",
            "A float16 gradient underflows to zero.",
        ),
        ("Cast to float32 before the lookup or the reuse, not after it.", "Scale the loss."),
    ),
    "non-finite": RuleText(
        "The loss, a gradient, a weight or a buffer is NaN or infinite.",
        (
            "The batch holds NaN, or the loss takes the logarithm of zero or divides by it.",
            "torch.where discards a branch whose derivative is NaN, and 0 * NaN is NaN.",
            "sqrt, log, acos or a power is taken at the edge of its domain.",
            "A float16 gradient overflows.",
            "A gradient scaler takes a NaN for an overflow, and skips every step from then on.",
            "In a diff: the run diverged before it saved, or float16 could not hold a weight.",
        ),
        (
            "Make the input safe before the operation, with clamp or an inner where.",
            "If a watch names no line, use a guard, which names it on an accelerator too.",
        ),
    ),
    "silent-term": RuleText(
        "A term too small to see in the total dominates the gradient of some weights.",
        (
            "A faint penalty reaches weights that the data does not. Adam ignores scale, so it "
            "moves them almost at full speed.",
        ),
        ("Log the term on its own, and check that it should reach these weights.", _ACCEPT),
    ),
    "never-trained": RuleText(
        "A trainable parameter gets no gradient or only zeros, or is in no optimizer.",
        (
            "The loss does not use the parameter.",
            "Its gradient is always exactly zero, as when both factors of a LoRA start at 0.",
            "A layer was added or replaced after the optimizer was built. If the optimizer still "
            "holds the old tensors, this is an error.",
        ),
        (
            "Freeze the parameter with requires_grad_(False), or use it.",
            "Build the optimizer after the model has its final parameters.",
        ),
    ),
    "lost-update": RuleText(
        "Updates move nothing: they round away in a parameter's dtype, or the rate has died away.",
        (
            "A bfloat16 weight near 1, such as a norm's scale, ignores any step below 0.002.",
            "A schedule that is meant in epochs is stepped after each batch, or ends too early.",
        ),
        (
            "Keep these parameters in float32, with autocast or master weights.",
            "Log the learning rate, and check where the scheduler is stepped.",
        ),
    ),
    "same-batch": RuleText(
        "Data-parallel ranks always deliver the very same gradient, so they share their data.",
        (
            "The loader has no DistributedSampler.",
            "The data is drawn at random, and every rank has the same seed.",
        ),
        ("Give each rank its own part of the data, or add its rank to the seed of the draw.",),
    ),
    "gradient-changed": RuleText(
        "The gradient at the step is not what backward produced for it, averaged across ranks.",
        (
            "Code edits .grad, other than by clipping, unscaling or averaging.",
            "zero_grad() is missing, or comes too early: gradients left from an earlier step or "
            "from another optimizer's loss join this one.",
            "The model is called beneath its DistributedDataParallel wrapper, so the ranks never "
            "average; or a reduction by hand leaves a parameter out.",
            "A communication hook returns something else, or each rank clips its own shard.",
        ),
        (
            "Call zero_grad() just before the backward that it belongs to.",
            "Call the wrapper, and clip by the norm over all ranks.",
            _ACCEPT,
        ),
    ),
    "weights-changed": RuleText(
        "Weights moved other than by the optimizer's rule.",
        (
            "Code between steps, or a hook, clamps, masks or edits weights.",
            "Master weights were copied before a checkpoint was loaded, or are not copied back.",
        ),
        ("Search for .data, copy_ and no_grad near the named parameter.", _ACCEPT),
    ),
    "discarded-batch": RuleText(
        "Step after step, the gradient of some micro-batches is cleared before any update uses it.",
        (
            "zero_grad() is inside the accumulation loop.",
            "Under Accelerate, zero_grad() comes before backward. It acts on the last micro-batch "
            "alone, and so clears the earlier ones.",
        ),
        ("Call zero_grad() once for each step, right after step().",),
    ),
    "uneven-mean": RuleText(
        "Micro-batches or ranks of different sizes count equally, so their tokens do not.",
        ("Each micro-batch takes its own mean, over a number of tokens or samples that varies.",),
        ("Sum the loss of each, and divide by the number of tokens in the whole step.", _ACCEPT),
    ),
    "misplaced-clip": RuleText(
        "Clipping does not act on the gradient that the step uses.",
        (
            "It comes before scaler.unscale_(), so the threshold meets the scaled gradient.",
            "It comes after each micro-batch, so the early ones are shrunk again and again.",
            "It comes after step(), and has no effect.",
            "Each rank clips before the ranks sum their gradients.",
        ),
        ("Clip once, after the last backward and unscale_(), and before step().",),
    ),
    "scale-not-removed": RuleText(
        "A gradient scaler's factor does not cancel in the gradient that the optimizer gets.",
        (
            "The loss goes through scaler.scale(), and optimizer.step() is called directly.",
            "A backward comes after scaler.unscale_().",
            "One of several losses skips scaler.scale(), and is unscaled with the others.",
        ),
        ("Call scaler.step(optimizer), and then scaler.update().",),
    ),
    "repeated-update": RuleText(
        "One gradient is applied more than once.",
        (
            "optimizer.step() is called beside scaler.step(optimizer).",
            "A parameter is listed twice, in one optimizer or in two that share a backward.",
        ),
        ("Step once for each gradient, and list each parameter once.", _ACCEPT),
    ),
    "frozen-moved": RuleText(
        "The optimizer moves a parameter that does not require a gradient.",
        ("It was frozen while it held a .grad, so momentum and weight decay go on acting.",),
        ("Set its .grad to None when you freeze it.",),
    ),
    "state-lost": RuleText(
        "A resumed optimizer starts without its moments.",
        (
            "The checkpoint was asked for the keys of a fresh optimizer, which has none yet.",
            "The state was loaded into an optimizer that is then replaced.",
        ),
        (
            "With torch.distributed.checkpoint, use get_optimizer_state_dict() on both sides.",
            "Load the state last, into the optimizer that will step.",
        ),
    ),
    "wrong-update": RuleText(
        "One of torch's own optimizers moved weights other than its rule says.",
        ("A kernel of the device, or a patch, mishandles a layout or a dtype.",),
        ("Try contiguous parameters, and another of foreach=False, foreach=True and fused=True.",),
    ),
    "stale-weights": RuleText(
        "The loss was computed from a copy of the weights that is older than the last update.",
        (
            "One autocast block spans several steps, and its cache keeps the first cast.",
            "A weight is cast or cloned once, before the loop.",
        ),
        ("Enter autocast inside the loop, around the forward pass alone.",),
    ),
    "untrained-term": RuleText(
        "A term counts in the loss that is logged, and no backward runs through it.",
        ("backward() is called on one part of the loss, and the total is logged.",),
        ("Call backward() on the total.", _ACCEPT),
    ),
    "idle-rows": RuleText(
        "Rows that the data did not touch got gradient or moved.",
        (
            "A term keeps state in the embeddings of unused tokens, or in an unrouted expert.",
            "An honest penalty reaches all rows. A watch reports that as a warning.",
            "In a diff, the list of used tokens is incomplete.",
        ),
        ("The ledger of a watched run names the term that reaches these rows.", _ACCEPT),
    ),
    "compiler-changed": RuleText(
        "Compiled code gives other values or gradients than eager code, beyond rounding.",
        (
            "Unsafe math reorders arithmetic that depends on rounding.",
            "A bug in a compiler back end or in a custom operator's decomposition.",
            "The compiled backward draws dropout again, as under a low activation_memory_budget.",
        ),
        ('Narrow it down with backend="aot_eager", and with torch.compiler.disable.',),
    ),
}
