"""Builds the small programs and kernels that test the emulator itself."""

import sys
import textwrap

from tests.cuda.emulated import emulate


def kernel(body="", name="test", target="sm_80"):
    """PTX of a kernel with one parameter, `%base`. `%t` is the thread's index, and `%own` and
    `%slot` are the addresses of its own word in the parameter's memory and in shared memory."""
    return f"""
.version 8.1
.target {target}
.address_size 64
.extern .shared .align 16 .b8 scratch[];
.visible .entry {name}(.param .u64 pointer)
{{
  .reg .pred %p<4>;
  .reg .b16 %h<4>;
  .reg .b32 %r<8>, %t;
  .reg .b64 %rd<4>, %base, %own, %shared, %slot;
  ld.param.u64 %base, [pointer];
  mov.u32 %t, %tid.x;
  mad.wide.u32 %own, %t, 4, %base;
  mov.u64 %shared, scratch;
  mad.wide.u32 %slot, %t, 4, %shared;
  {body}
  ret;
}}
"""


def source(program):
    """A program that starts on card 0 with a `stream`, and an `empty` kernel loaded."""
    return "\n".join(
        [
            "from tests.cuda.driver_calls import *",
            "context = use_card(0)",
            "stream = new_stream()",
            f"empty_ptx = {kernel()!r}",
            "empty = load(empty_ptx)",
            textwrap.dedent(program),
            "clean_up()",
        ]
    )


def run(program, *options):
    return emulate(sys.executable, "-S", "-c", source(program), options=options, timeout=120)


def output(program, *options):
    """What a correct program prints, split into words."""
    result = run(program, *options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def violation(result):
    """The one violation that a run reported."""
    lines = result.stderr.splitlines()
    (line,) = (each for each in lines if each.startswith("emulate-cuda: violation in "))
    assert result.returncode != 0
    return line
