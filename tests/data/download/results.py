"""What a download left, and what it printed."""

import shlex


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def printed_command(output, heading):
    command = output.partition(heading)[2].strip().split("\n\n")[0]
    return shlex.split(command.replace("\\\n", ""))[1:]
