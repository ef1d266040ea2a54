"""`--set` changes a variable in each file that has it, and what it replaces in any of them counts."""


def test_a_variable_that_holds_text_is_named(launcher):
    assert launcher.load("step=2", "num_rounds=1").replaced_more_than_numbers == ()
    assert set(launcher.load("app_config=!!int 0").replaced_more_than_numbers) == {"app_config"}


def test_a_number_in_one_file_does_not_hide_a_list_in_another(launcher):
    launcher.change("config_fed_server.conf", "num_rounds = 3", "num_rounds = 3\nstep = [a, b]")
    assert launcher.load("step=!!int 2").replaced_more_than_numbers == ("step",)


def test_changing_one_entry_leaves_the_rest_of_another_files_mapping_alone(launcher):
    launcher.change("config_fed_server.conf", "num_rounds = 3", "run { rounds = 3, rate = 1 }")
    launcher.change("config_fed_server.conf", '"{num_rounds}"', "${run.rounds}")
    launcher.change("config_fed_client.conf", "step = 1.0", "step = 1.0\nrun { rounds = 9, rate = 1 }")
    assert launcher.load("run.rate=2").workflows[0].controller.num_rounds == 3
