import pytest
import same_weights


@pytest.mark.framework
def test_random_numbers_give_the_same_weights_on_any_number_of_ranks(cli, scripts, tmp_path):
    configs = [{}]  # compiling on seven ranks takes a minute, so test_dropout.py has graph mode
    same_weights.check(cli, "mindspore", scripts / "noisy_adapter.py", tmp_path, configs)
