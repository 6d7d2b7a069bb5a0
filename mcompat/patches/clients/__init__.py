FILES = ("training_arguments",)
