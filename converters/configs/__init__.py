"""A model's `config.json`, the settings of a Megatron run, and the ways between the two.

run_args, run_defaults   read a run's settings, and give them one form
compare_with_run         check a given config against those settings
derive                   make a config from them, if the run saved none
to_run, flags            go from a config to Megatron's settings and arguments
hf_config, rope          read, edit and finish the config itself
"""
