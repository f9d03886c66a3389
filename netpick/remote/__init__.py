"""`--hosts`: runs a netpick command on every node over ssh. Touches ssh, pipes and the nodes' processes.

The machine on which the user typed the command is called the terminal. There, `hostlist` parses the hosts, `forwarding`
selects the environment variables, `login` builds the ssh command, `connection` owns one ssh process, `session` controls
all of them, and `multiplexer` prints their output. On each node, `supervisor` runs the command and terminates it when
the connection closes. `protocol` defines the messages between the two sides.
"""
