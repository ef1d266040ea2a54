"""How a job's model gets to the sites of a job that starts from it. The daemons do this before that job runs.

1. The submitter has each result site of the earlier job keep the model, and gets its sealed receipt. The order that
   they then sign has the receipt's digest, and names those sites as the model's holders (admin/starting_model.py).
2. Once a site may run the new job, it takes the model from its own disk if it is a holder, and else fetches it sealed
   from one. It shows the holder the signed order. Until it has the model, it is not ready for the job (fetcher.py).
3. The holder treats that as a download by the submitter, and hands the model only to the order's sites (holder.py).
4. The job process puts the model's values into the first model that the code builds (execution/starting_values.py).
"""
