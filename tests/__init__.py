from anchor_jax import processes

processes.make_room_for_interpreter()
