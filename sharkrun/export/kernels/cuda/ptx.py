"""NVIDIA instructions that MLIR has no portable op for, as inline PTX.

They address memory by bytes: shared memory with an i32, and global memory with an i64.
"""

from collections.abc import Sequence

from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.dispatch import Kernel
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, I32, I64, INDEX, Code, Size, Type, Value

WARP = 32  # Threads.
QUAD_BYTES = 16  # What one thread copies at once, and a row of an `ldmatrix` matrix.
_REGISTER_CLASSES = {I32: "r", I64: "l", F32: "f"}
_SHARED_POINTER = Type("!llvm.ptr<3>")


def inline(
    code: Code,
    text: str,
    inputs: Sequence[Value] = (),
    results: Sequence[Type] = (),
    updated: Sequence[Variable] = (),
    is_pure: bool = False,
) -> list[Value]:
    """Emits PTX whose operands, from `$0` on, are the results, `updated` and then the inputs.

    Unless it is pure, it stays in order with all loads and stores.
    """
    outputs = [*results, *(each.type for each in updated)]
    operands = [*inputs, *updated]
    constraints = [f"={_REGISTER_CLASSES[kind]}" for kind in outputs]
    constraints += [_REGISTER_CLASSES[each.type] for each in inputs]
    constraints += [str(len(results) + index) for index in range(len(updated))]
    constraints += [] if is_pure else ["~{memory}"]
    effects = "" if is_pure else "has_side_effects "
    names = ", ".join(map(str, operands))
    kinds = ", ".join(str(each.type) for each in operands)
    call = f'llvm.inline_asm {effects}"{text}", "{",".join(constraints)}" {names} : ({kinds}) ->'
    if not outputs:
        code.lines.append(f"{call} ()")
        return []
    if len(outputs) == 1:
        values = [code.emit(outputs[0], f"{call} {outputs[0]}")]
    else:
        struct = Type(f"!llvm.struct<({', '.join(map(str, outputs))})>")
        whole = code.emit(struct, f"{call} {struct}")
        values = [
            code.emit(kind, f"llvm.extractvalue {whole}[{index}] : {struct}")
            for index, kind in enumerate(outputs)
        ]
    for variable, value in zip(updated, values[len(results) :], strict=True):
        variable.set(value)
    return values[: len(results)]


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def address_of(buffer: Buffer, index: Size = 0) -> Value:
    """Returns the address of an element in global memory."""
    extract = f"memref.extract_aligned_pointer_as_index {buffer.name} : {buffer.memref} -> index"
    offset = index.to(INDEX) if isinstance(index, Value) else index
    return (buffer.code.emit(INDEX, extract) + offset * (buffer.element.bits // 8)).to(I64)


def shared_memory(kernel: Kernel, num_bytes: int) -> Value:
    """Allocates shared memory, and returns its address, which is a multiple of 1,024."""
    return address_of(kernel.local(num_bytes // QUAD_BYTES, I32 * 4, alignment=1024)).to(I32)


def load_shared(address: Value, kind: Type) -> Value:
    return address.code.emit(kind, f"llvm.load {_pointer(address)} : {_SHARED_POINTER} -> {kind}")


def store_shared(address: Value, value: Value) -> None:
    line = f"llvm.store {value}, {_pointer(address)} : {value.type}, {_SHARED_POINTER}"
    address.code.lines.append(line)


def _pointer(address: Value) -> Value:
    return address.code.emit(_SHARED_POINTER, f"llvm.inttoptr {address} : i32 to {_SHARED_POINTER}")


def copy_async(
    destination: Value,
    source: Value,
    size: int = QUAD_BYTES,
    *,
    offset: int = 0,
    num_read: Value | None = None,
    policy: Value | None = None,
) -> None:
    """Starts copying 4, 8 or 16 bytes to shared memory, at `destination + offset`.

    Those after `num_read` become zeros.
    """
    if policy is not None:
        # If part of the address is the same in all lanes, ptxas 13.0 makes an illegal instruction
        # of a copy with a policy. It cannot see the parts through this.
        text = "min.u32 $0, $1, 262144;"
        (destination,) = inline(source.code, text, [destination], [I32], is_pure=True)
    level = "cg" if size == QUAD_BYTES else "ca"  # Only whole quads may bypass the L1 cache.
    hint = "" if policy is None else ".L2::cache_hint"
    optional = [each for each in (num_read, policy) if each is not None]
    operands = "".join(f", ${2 + index}" for index in range(len(optional)))
    text = f"cp.async.{level}.shared.global{hint} [$0], [$1], {size}{operands};"
    inline(source.code, text, [destination + offset, source, *optional])


def cache_policy(code: Code, name: str = "evict_first") -> Value:
    """Returns an L2 policy. The default is for data that is read once: it displaces no other."""
    text = f"createpolicy.fractional.L2::{name}.b64 $0, 1.0;"
    (policy,) = inline(code, text, results=[I64], is_pure=True)
    return policy


def warp_barrier(code: Code) -> None:
    """Orders the memory accesses of a warp's lanes, like `__syncwarp`."""
    inline(code, "bar.warp.sync -1;")


def from_lane(value: Value, lane: Value) -> Value:
    """Returns another lane's i32."""
    (result,) = inline(value.code, "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [value, lane], [I32])
    return result


def commit_copies(code: Code) -> None:
    """Makes a group of the copies that this thread has started since the last group."""
    inline(code, "cp.async.commit_group;")


def wait_for_copies(code: Code, groups_left: int) -> None:
    """Waits for all but this thread's latest groups. Other threads then need a barrier."""
    inline(code, f"cp.async.wait_group {groups_left};")


def load_matrices(address: Value) -> list[Value]:
    """Loads four matrices of 8 quads from shared memory, and returns a word of each.

    Lane i gives the address of row i % 8 of matrix i // 8, and gets word i % 4 of row i // 4.
    """
    text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_registers(0, 4)}, [$4];"
    return inline(address.code, text, [address], [I32] * 4)


def exp2(x: Value) -> Value:
    (result,) = inline(x.code, "ex2.approx.ftz.f32 $0, $1;", [x], [F32], is_pure=True)
    return result


def divide(a: Value, b: Value) -> Value:
    """Divides to two units in the last place, with a product that is fused with nothing."""
    (inverse,) = inline(a.code, "rcp.approx.ftz.f32 $0, $1;", [b], [F32], is_pure=True)
    (result,) = inline(a.code, "mul.rn.f32 $0, $1, $2;", [a, inverse], [F32], is_pure=True)
    return result


def count_true(condition: Value) -> Value:
    """Counts the lanes of the warp in which a condition holds."""
    text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    flag = condition.where(condition.code.constant(1, I32), 0)
    (ballot,) = inline(condition.code, text, [flag], [I32])
    return ballot.math("ctpop")


def round_pair(low: Value, high: Value, kind: str) -> Value:
    """Rounds two floats that fit to "f16" or "bf16", and packs them in a word."""
    text = f"cvt.rn.{kind}x2.f32 $0, $1, $2;"
    (word,) = inline(low.code, text, [high, low], [I32], is_pure=True)
    return word


def count_arrival(num_counters: int, index: Value, num_expected: Value) -> Value:
    """Adds one to a counter that all workgroups share, and says whether this is the last arrival.

    The counters belong to the kernel and start at zero, and the last arrival resets its own. It
    also sees all that the others wrote before they arrived.
    """
    text = f"{{ .global .align 4 .u32 arrivals[{num_counters}]; mov.u64 $0, arrivals; }}"
    (counters,) = inline(index.code, text, results=[I64])
    last = num_expected.to(I32) - 1
    operands = [counters + index.to(I64) * 4, last]
    (before,) = inline(index.code, "atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;", operands, [I32])
    return before == last


def multiply_by_warpgroup(
    kind: str, a: Sequence[Sequence[Value]], b: Value, sums: Sequence[Sequence[Variable]]
) -> None:
    """Runs Hopper's `wgmma` over 64 inputs, and waits for it. It gives the bits of `mma`.

    Four warps each bring their own fragments of A, and share B. `a` is [fragment][register], with
    four registers for each 16 inputs. `b` is the address of rows of 128 bytes, in which quad q of
    row r is at place q ^ (r % 8). `sums` is [fragment][register], with four for each 8 rows.
    """
    num_sums = len(sums[0])
    first_a = len(sums) * num_sums
    first_b = first_a + 16 * len(a)
    # A descriptor has the address, the stride of 8 rows and the swizzle, in units of 16 bytes.
    descriptor = (b >> 4).to(I64) + (1 << 16 | 64 << 32 | 1 << 62)
    instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * num_sums}k16.f32.{kind}.{kind}"
    lines = ["wgmma.fence.sync.aligned;"]
    for step in range(4):
        for fragment in range(len(a)):
            accumulators = _registers(fragment * num_sums, num_sums)
            operands = _registers(first_a + 16 * fragment + 4 * step, 4)
            lines.append(
                f"{instruction} {accumulators}, {operands}, ${first_b + step}, 1, 1, 1, 0;"
            )
    lines += ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"]
    inputs = [word for fragment in a for word in fragment]
    inputs += [descriptor + 2 * step for step in range(4)]
    inline(b.code, "\\n".join(lines), inputs, updated=[each for own in sums for each in own])


def publish_to_warpgroup(code: Code) -> None:
    """Lets `wgmma` read what this thread has written to shared memory, after the next barrier."""
    inline(code, "fence.proxy.async.shared::cta;")
