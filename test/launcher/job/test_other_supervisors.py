"""What Ray and Spark need from the launcher. test/engines runs the engines themselves."""

import json
import re

from jobs import run
from roundel._placement import rank_variables


def test_ranks_get_the_positions_that_roundelrun_would_give():
    hosts = "127.0.0.2:1,127.0.0.3:3,127.0.0.4:2"
    lines = run("roundelrun", "--dry-run", "-np", 6, "-H", hosts).stdout.splitlines()
    form = (
        "rank {HOROVOD_RANK}: host {HOROVOD_HOSTNAME}, local rank {HOROVOD_LOCAL_RANK} of "
        "{HOROVOD_LOCAL_SIZE}, cross rank {HOROVOD_CROSS_RANK} of {HOROVOD_CROSS_SIZE}"
    )
    ranks = rank_variables([re.search("host (.*?),", line)[1] for line in lines])
    assert [form.format_map(each) for each in ranks] == lines


def test_the_membership_service_begins_an_epoch_after_a_loss():
    def waiting(worker):
        return {"kind": "report", "worker": worker, "text": json.dumps({"kind": "waiting"})}

    advance = {"kind": "advance", "unwanted": [], "expects_more": False}
    events = [{"kind": "add", "worker": n, "text": host, "slot": 0} for n, host in enumerate("ab")]
    events += [waiting(0), waiting(1), advance]
    events += [{"kind": "killed", "worker": 0, "text": "was lost"}, waiting(1), advance]
    command = ["roundelrun", "--as-membership", "-np", 1, "--min-np", 1, "--dry-run"]
    output = run(*command, input="\n".join(map(json.dumps, events))).stdout
    answers = [json.loads(line) for line in output.splitlines()]
    assert [each["members"] for each in answers if ["begin", 0, ""] in each["actions"]] == [
        [0, 1],
        [1],
    ]
    assert ["stop", 0, ""] in answers[5]["actions"]
    assert answers[-1]["blacklisted"] == ["a"]
