<?php
// An echo server that calls exec for each "!": subprocess.php server ADDRESS PORT.
$listener = stream_socket_server("tcp://$argv[2]:$argv[3]");
while ($connection = stream_socket_accept($listener, -1)) {
    while (($data = fread($connection, 8192)) != '') {
        if ($data[0] === '!') {
            exec('true', $output, $status);
            echo "status $status\n";
        }
        fwrite($connection, $data);
    }
    fclose($connection);
}
