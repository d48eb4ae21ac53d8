from page import run

import distcore

run("clusters/sagemaker.md", 0)

strategy = run("backends/paddle.md", 4)["strategy"]
assert strategy.describe()["a_sync_configs"] == {"k_steps": 100}

rule = run("plugins.md", 0)["distcore_check"]
for ranks, codes in ((64, []), (65, ["site-precision"])):
    plan = distcore.get_strategy("torch", {"parallel": {"data_parallel": ranks}}).plan
    assert [finding.code for finding in rule(plan)] == codes
