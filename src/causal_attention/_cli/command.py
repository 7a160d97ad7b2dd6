"""One run of the command: read, solve and show."""

import sys

from ..learn.exercise import Exercise, head_name
from ..learn.labels import token_labels
from .arguments import Arguments
from .messages import CommandError, report
from .reading.matrices import Given
from .reading.sources import read_inputs
from .writing.files import check_destinations, write_text
from .writing.result import text_lines, write_output

_WRONG = 1
_AS_WRITTEN = "That is with -1e9 taken literally, which lets hidden keys through on this input."


def run(arguments: Arguments) -> int:
    if arguments.version or arguments.info:
        from .info import info, version

        print(info() if arguments.info else version())
        return 0
    if arguments.test is not None:
        from .running.solution import judge_file

        verdict = judge_file(arguments.test, arguments.time_limit)
        print(verdict, flush=True)
        if not verdict.total:
            raise CommandError("the solution could not be called, so it has no score")
        return 0 if verdict else _WRONG

    # Whatever can be refused is refused before the work starts and before anything is written.
    check_destinations(
        {"-o": arguments.output, "--plot": arguments.plot},
        {"the input": arguments.file, "the answer": arguments.check},
    )
    if arguments.practice is None:
        return _answer(arguments, read_inputs(arguments.file))

    from ..learn.practice import practice_problem, practice_text

    if arguments.needs_kernel():
        problem = practice_problem(arguments.practice)
        return _answer(arguments, Given(problem.q, problem.k, problem.v))
    write_text(arguments.output, practice_text(arguments.practice))
    return 0


def _answer(arguments: Arguments, inputs: Given) -> int:
    from .solve import solve

    whole = Exercise.classic(inputs.q, inputs.k, inputs.v)._replace(window=arguments.window)
    if arguments.scale is not None:
        whole = whole._replace(scale=arguments.scale)
    try:
        whole.check_scores_fit()
        head = whole.find_head(arguments.head)
        labels = token_labels(whole, arguments.tokens, "--tokens")
    except ValueError as error:
        raise CommandError(str(error)) from None
    literal = whole.head(head) if arguments.head else whole
    if arguments.mask_value is None:
        exercise, note = literal.sealed()
    else:
        exercise, note = literal._replace(mask_value=arguments.mask_value), ""
    if arguments.plot is not None:
        from .writing.plot import check_plottable, write_plot

        check_plottable(exercise)
    if arguments.check is not None:
        from .reading.answer import read_answer

        answer = read_answer(arguments.check, inputs.v.shape[-1])

    output = solve(exercise)
    if note:
        report("note", note)

    form = arguments.document_form()
    if arguments.output is not None and form is None:
        write_output(arguments.output, output, arguments.decimals)
    if arguments.plot is not None:
        write_plot(arguments.plot, exercise, labels, head_name(head) if arguments.head else "")
    if arguments.explain:
        from ..learn.explanation import Explanation

        whole = whole._replace(mask_value=exercise.mask_value)
        steps = Explanation(whole, labels, head, arguments.decimals, inputs.is_projected, note)
        write_text(arguments.output if form else None, steps.render(form or "terminal"))
    if arguments.check is not None:
        from ..learn.checking.answer import judge_answer

        is_right, lines = judge_answer(answer, exercise, output)
        if note and not is_right:
            is_right, approval = judge_answer(answer, literal, solve(literal, warn=False))
            lines = [*approval, _AS_WRITTEN] if is_right else lines
        print("\n" * (arguments.explain and not form) + "\n".join(lines))
        return 0 if is_right else _WRONG
    if arguments.output is None and not arguments.explain:
        sys.stdout.writelines(text_lines(output, arguments.decimals))
    return 0
