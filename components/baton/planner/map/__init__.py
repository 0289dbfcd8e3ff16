"""Where splitting wins: for each model, prompt length and latency limit, by simulation."""
