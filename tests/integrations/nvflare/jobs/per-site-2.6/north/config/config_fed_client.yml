format_version: 2
executors:
  - tasks: ["cyclic_*"]
    executor: {name: CyclicClientController}
  - tasks: ["*"]
    executor:
      path: nvflare.app_opt.pt.in_process_client_api_executor.PTInProcessClientAPIExecutor
      args: {task_script_path: train.py, task_script_args: "{JOB_CUSTOM_DIR} model_{epoch}.pt"}
components:
  - {id: net, path: net.Net, args: {width: 3}}
  - id: persistor
    name: PTFileModelPersistor
    args: {model: net, exclude_vars: "^private"}
  - {id: shareable_generator, name: FullModelShareableGenerator}
